"""The Qwen families, by generation."""
