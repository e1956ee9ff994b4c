"""Checks everything but Python: shell scripts, variables, requirements, containers and key files."""
