"""Shows what a model is given, and compares its answers with transformers'."""
