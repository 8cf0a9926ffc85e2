"""Decodes files into upright RGB images, timed frames and audio, within stated limits."""
