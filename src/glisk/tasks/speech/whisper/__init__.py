"""How Whisper is prompted, steered and read."""
