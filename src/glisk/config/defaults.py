"""The commands' default models, sizes and conventions. It imports nothing, so --help is quick."""

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
DOCUMENT_MODEL = "ibm-granite/granite-docling-258M"
EMBEDDING_MODEL = "Qwen/Qwen3-VL-Embedding-2B"
SPEECH_MODEL = "openai/whisper-small"
PAGE_TOKENS = 8192  # The longest answer that `convert` allows a page, by default.
TRANSCRIPT_FORMATS = ("txt", "srt", "vtt", "json")
STDIN = "-"  # In place of a file's name.
SOME_FAILED = 3  # The exit status of a job that was done only in part.
RUNNERS = ("auto", "generate", "pooling")
AUTO_LENGTH = -1  # As `max_model_len`: as much as the model and the memory allow.
