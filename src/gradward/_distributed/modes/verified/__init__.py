"""Verified collective mode, in which no rank is taken at its word. docs/verified.md has the argument."""
