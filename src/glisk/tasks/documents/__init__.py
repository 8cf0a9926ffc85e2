"""Converts documents to Markdown and other formats, a page at a time."""
