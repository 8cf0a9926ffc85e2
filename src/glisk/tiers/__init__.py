"""Places below the KV and encoder caches, where what they lose can be found again."""
