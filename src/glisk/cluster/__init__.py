"""Serving and long jobs on Ray. Nothing outside this package imports Ray."""
