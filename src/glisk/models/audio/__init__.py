"""Features of sound, and the towers that encode them."""
