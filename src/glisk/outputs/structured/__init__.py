"""Structured outputs: grammars from schemas, and checks of the finished answer."""
