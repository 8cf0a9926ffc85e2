"""Turns files into pixels and samples, in worker processes: see `media/workers.py`."""
