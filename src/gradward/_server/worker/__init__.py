"""The worker's side of a job: `connect()`, and the calls that it makes to the server."""
