"""The parameter server and its workers: a gRPC shell around the protocol."""
