"""The options of an engine and of a request, with their checks."""
