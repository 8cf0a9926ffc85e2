"""Shows what a model is given: pieces, frames, token counts and positions. No decoder runs."""
