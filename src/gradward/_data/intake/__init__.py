"""Checks samples on their way into a job."""
