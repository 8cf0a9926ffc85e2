"""ERNIE-4.5-VL."""
