"""The routes behind the built-in page. They change with it, and are no API for other programs."""
