"""Ray, in a network namespace."""
