"""Turns recordings into timed text."""
