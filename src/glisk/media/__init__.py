"""From bytes to upright RGB pictures and timed frames, within stated limits."""
