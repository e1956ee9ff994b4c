"""Statistical tests on samples in memory: `backdoor` for planted triggers, and `quality` for other faults."""
