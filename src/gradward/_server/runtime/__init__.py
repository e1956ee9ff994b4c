"""The server process: gRPC, TLS, the step loop and checkpoints. All of the server's I/O is here."""
