"""Runs one question over many files, into a table that survives being killed."""
