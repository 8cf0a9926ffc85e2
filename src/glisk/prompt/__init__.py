"""The `Prompt` value, and how text and media layouts become one."""
