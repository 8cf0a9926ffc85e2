"""Finds a model, fits it into memory, and starts its engine."""
