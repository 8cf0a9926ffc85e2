"""The public library: `LLM` and `AsyncLLM`."""
