"""The Qwen families, one module for each generation. They share `vision` (the processor and the
tower), `vl_gguf` (its mmproj files) and `omni` (audio beside video).
"""
