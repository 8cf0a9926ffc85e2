"""Turns a hub name, a folder or a GGUF file into configuration files and named tensors."""
