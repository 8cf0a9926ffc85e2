"""The decoder, the vision and audio towers, and under `families` what differs between models."""
