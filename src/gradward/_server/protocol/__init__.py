"""What a server and its workers say to each other, with no I/O."""
