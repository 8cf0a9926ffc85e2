"""Finds where somebody speaks."""
