"""Serving and batches on Ray. Nothing outside this package imports Ray."""
