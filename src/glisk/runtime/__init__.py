"""Loads a model, starts its engine, and runs requests in it."""
