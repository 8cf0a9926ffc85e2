"""The HTTP dialects that the server speaks."""
