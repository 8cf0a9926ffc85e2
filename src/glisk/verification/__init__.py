"""Compares Glisk with transformers, which the `verify` extra brings."""
