"""What a server and its workers both know: addresses, frames, the model's schema and the job's limits."""
