"""Named, typed values that a model is asked for."""
