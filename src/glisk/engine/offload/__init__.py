"""Stores below the KV and encoder caches: host memory, a folder, or other processes."""
