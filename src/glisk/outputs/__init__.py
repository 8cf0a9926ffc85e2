"""Turns sampled tokens into results."""
