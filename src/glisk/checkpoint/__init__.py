"""From a hub name or a folder to configuration files and named tensors."""
