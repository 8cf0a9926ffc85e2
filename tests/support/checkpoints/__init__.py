"""Tiny checkpoints, and transformers' answers on them."""
