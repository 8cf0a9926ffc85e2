"""Follows a stream, a camera or a file, and asks the model whenever the scene has changed."""
