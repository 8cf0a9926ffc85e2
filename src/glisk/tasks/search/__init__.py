"""Finds photos, moments, pages and passages by a description or by their words."""
