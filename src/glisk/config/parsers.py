"""vLLM's names for parsers, and the format in `chat.formats` that each one means."""

TOOL_CALL_PARSERS = {
    "gemma4": "gemma4",
    "glm45": "glm",
    "glm47": "glm",
    "hermes": "hermes",
    "llama3_json": "llama3",
    "mistral": "mistral",
    "qwen3_coder": "qwen_xml",
    "qwen3_xml": "qwen_xml",
}
REASONING_PARSERS = {
    "deepseek_r1": "think",
    "ernie45": "think",
    "gemma4": "gemma4",
    "glm45": "think",
    "mistral": "mistral",
    "qwen3": "think",
}
