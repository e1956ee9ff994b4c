"""Verified mode, in which no rank's claims are trusted. docs/verification.md has the argument.

From the bottom up: `agreement` is the signed broadcast, `session` the checked rounds, `claims` the checks on
what an owner computed, and `step` runs those checks in one step.
"""
