"""Chat templates, and the formats in which models write reasoning and tool calls."""
