"""Signs and verifies manifests of files, as in-toto statements in DSSE envelopes."""
