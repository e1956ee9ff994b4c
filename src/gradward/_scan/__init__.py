"""Reads a data set, screens it, and writes what was found."""
