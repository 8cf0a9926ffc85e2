"""The Qwen families, one module for each generation's `model_type`.

They share `processor` (images and video), `tower` (the ViT), `vl_gguf` (its mmproj files) and
`omni` (audio beside video).
"""
