"""Embeds texts and files, and scores pairs of them."""
