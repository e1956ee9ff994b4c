"""Verified collective mode, in which no rank is taken at its word. docs/verification.md has the argument."""
