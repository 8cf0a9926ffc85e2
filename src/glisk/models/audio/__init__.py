"""Audio features, and the towers that encode them."""
