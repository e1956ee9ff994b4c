"""The server's state machine: who may call, which gradients count, and when a step closes. It has no I/O."""
