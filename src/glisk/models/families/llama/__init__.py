"""Llama and Llama 4."""
