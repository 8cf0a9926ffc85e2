"""The files that commands write for their users."""
