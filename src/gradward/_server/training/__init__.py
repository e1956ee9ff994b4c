"""The server's copy of the model: applies updates, audits gradients, and judges whether the job learns."""
