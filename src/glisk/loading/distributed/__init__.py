"""One model on several devices. Rank 0 has the engine, and the others repeat its calls."""
