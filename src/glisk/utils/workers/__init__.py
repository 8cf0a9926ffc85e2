"""Runs code that untrusted input could crash, stall or bloat, in child processes."""
