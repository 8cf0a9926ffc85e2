"""The `Ops` protocol that models are written against, and its implementations."""
