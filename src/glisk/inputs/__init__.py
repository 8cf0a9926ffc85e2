"""Turns conversations and their media into prompts."""
