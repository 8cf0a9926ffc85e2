"""From a caller's messages and options to an engine's sequences, and from tokens back to text."""
