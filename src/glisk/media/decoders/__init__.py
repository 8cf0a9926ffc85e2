"""Turns files into pixels. These functions run in worker processes: see `media/workers.py`."""
