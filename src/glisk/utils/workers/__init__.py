"""Runs code that strangers' input could crash, stall or bloat, in child processes."""
