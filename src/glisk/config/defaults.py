"""The commands' default models, sizes and conventions. It imports little, so --help is quick."""

from typing import Literal, TypeAlias

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
STILLS_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # It reads better, but takes no clips.
DOCUMENT_MODEL = "ibm-granite/granite-docling-258M"
EMBEDDING_MODEL = "google/siglip2-base-patch16-224"
TEXT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKING_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPEECH_MODEL = "nvidia/parakeet-tdt-0.6b-v3"
SPEECH_FALLBACK_MODEL = "openai/whisper-small"  # For what the default cannot do.
LANGUAGE_MODEL = "openai/whisper-tiny"  # Names languages for a model that cannot.
AUTO_SPEECH = "auto"  # As a model's name: the default, with its fallback.
MAX_LINE_WIDTH, MAX_LINE_COUNT = 42, 2  # Of a subtitle.
TOP = 10  # Results of a search.
KEEP_ALIVE_SECONDS = 300  # For which one of several models stays while it is idle.
TextLayerUse: TypeAlias = Literal["auto", "never", "only"]
PAGE_TOKENS = 8192  # The longest answer that `convert` allows a page, by default.
TRANSCRIPT_FORMATS = ("txt", "srt", "vtt", "json")
STDIN = "-"  # In place of a file's name.
SOME_FAILED = 3  # The exit status of a job that was done only in part.
RUNNERS = ("auto", "generate", "pooling")
AUTO_LENGTH = -1  # As `max_model_len`: as much as the model and the memory allow.
