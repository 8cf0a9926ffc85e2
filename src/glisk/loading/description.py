"""What a model can do and what it takes, which is known before its weights are read."""

import enum
from dataclasses import dataclass

from glisk.backends.names import is_gpu
from glisk.backends.selector import resolve_device
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.tensors import Tensors
from glisk.config.settings import Settings
from glisk.inputs.processor import InputProcessor
from glisk.loading.tasks import Task
from glisk.models.prompts import DEFAULT_OCR_PROMPT


class Job(enum.Enum):
    """What a server may have a model of its own for."""

    CHAT = "chat"
    SPEECH = "speech"
    DOCUMENTS = "documents"
    EMBEDDING = "embedding"
    RERANKING = "reranking"


@dataclass(frozen=True)
class Description:
    tasks: frozenset[Task] = frozenset()
    media_kinds: tuple[str, ...] = ()
    max_length: int = 0
    reads_pages: bool = False  # Whether it was made for that.
    thinks: bool = False
    model_type: str = ""
    dtype: str = ""
    is_on_gpu: bool = False
    parameters: int = 0
    file_bytes: int = 0
    # From `load.describe`: what it takes with full caches, and what its device had free.
    memory_bytes: int = 0
    spare_bytes: int = 0

    @staticmethod
    def of(
        settings: Settings,
        checkpoint: Checkpoint,
        tensors: Tensors,
        inputs: InputProcessor,
        tasks: frozenset[Task],
    ) -> "Description":
        return Description(
            tasks=tasks,
            media_kinds=tuple(inputs.media_kinds),
            max_length=inputs.max_length,
            reads_pages=inputs.ocr_prompt is not DEFAULT_OCR_PROMPT,
            thinks=bool(inputs.renderer.reasoning_tags),
            model_type=str(checkpoint.config["model_type"]),
            dtype=settings.dtype,
            is_on_gpu=is_gpu(resolve_device(settings.device, settings.dtype)),
            parameters=tensors.parameters,
            file_bytes=tensors.file_bytes,
        )

    @property
    def writes_text(self) -> bool:
        return bool(self.tasks & {Task.GENERATE, Task.TRANSCRIBE})

    @property
    def jobs(self) -> list[Job]:
        """Those that it can do. The first is what it was made for."""
        generates = Task.GENERATE in self.tasks
        embeds = Task.EMBED in self.tasks
        candidates = [
            (Job.EMBEDDING, embeds),
            (Job.RERANKING, Task.SCORE in self.tasks),
            (Job.DOCUMENTS, generates and self.reads_pages),
            (Job.CHAT, generates),
            (Job.DOCUMENTS, generates and "image" in self.media_kinds),
            (Job.SPEECH, Task.TRANSCRIBE in self.tasks),
        ]
        return list(dict.fromkeys(job for job, can_do in candidates if can_do))
