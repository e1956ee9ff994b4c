"""A run's audit logs as one page that a person can read. Nothing here imports torch."""
