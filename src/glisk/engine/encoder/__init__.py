"""Schedules the encoders, and caches their embeddings."""
