"""Checkpoints, oracles and files that the tests build for themselves."""
