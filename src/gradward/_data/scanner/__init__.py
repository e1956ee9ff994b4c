"""Reads a data set in any common form, tests it, and reports what is wrong with which sample."""
