"""Speculative decoding: guesses at the next tokens, which a step checks all at once."""
