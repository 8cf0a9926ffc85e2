"""The paged caches of a decoder's layers, and their prefix caching."""
