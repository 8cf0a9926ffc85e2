"""Tool calls: their formats, grammars and parsers."""
