"""Reads a page from its text layer, and holds what a model wrote to that layer."""
