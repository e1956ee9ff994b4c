"""Remote attestation: a worker measures its code and machine, and the server checks that against a policy."""
