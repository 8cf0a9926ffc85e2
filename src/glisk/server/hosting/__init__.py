"""Several models behind one port. Each is loaded on request, in a process of its own."""
