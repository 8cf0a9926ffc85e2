"""A model's LoRA adapters: those that have names, and those that requests have lately used."""

import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from glisk.backends.ops import Backend
from glisk.checkpoint import peft
from glisk.config.settings import Settings
from glisk.errors import GliskError, InputError, ModelError, one_line
from glisk.models.adapters import LoraTargets, fit_adapter
from glisk.prompt.prompt import Adapter
from glisk.utils.lru import LruCache

MAX_CACHED_BYTES = 2 << 30  # Of files. An adapter that a request uses stays loaded in any case.
# What the names of a model's quantised copies add to its own.
COPY_MARKS = re.compile(
    r"[-_.](unsloth|bnb|awq|gptq|gguf|fp8|bf16|int[48]|w[48]a\d+|[48]bit|quantized|dynamic|hf)\b.*"
)


class LoraManager:
    """Loads adapters, for any thread. Those of `lora_modules` are loaded at once."""

    def __init__(
        self,
        settings: Settings,
        lora_targets: LoraTargets,
        renames: Mapping[str, str],
        ops: Backend,
    ) -> None:
        self._settings = settings
        self._lora_targets = lora_targets
        self._renames = renames
        self._ops = ops
        self._loaded: LruCache[Adapter] = LruCache(MAX_CACHED_BYTES)
        self._lock = threading.Lock()
        self.named = {name: self.load(name, path) for name, path in settings.adapter_paths.items()}

    def load(self, name: str, path: str) -> Adapter:
        """Returns the adapter in a folder or on the hub. Files that have changed are read again."""
        if not self._settings.enable_lora:
            raise InputError("adapters need enable_lora (--enable-lora)")
        try:
            folder = peft.locate(path)
            files = [(folder / file).stat() for file in (peft.CONFIG, peft.WEIGHTS)]
            key = folder, *((file.st_size, file.st_mtime_ns, file.st_ino) for file in files)
            with self._lock:
                adapter = self._loaded.use(key) or self._fit(peft.read(folder))
                self._loaded.put(key, adapter, files[-1].st_size)
        except (GliskError, OSError, TypeError, AttributeError, re.error) as error:
            raise ModelError(f"the adapter {name} cannot be used: {one_line(error)}") from error
        return adapter

    def _fit(self, lora: peft.LoraCheckpoint) -> Adapter:
        names = [_hub_name(model) for model in (lora.base, self._settings.model)]
        if all(names) and names[0] != names[1]:
            raise ModelError(
                f"it was trained on {lora.base}; if that is this model under another name, remove "
                f"base_model_name_or_path from its {peft.CONFIG}"
            )
        adapter = fit_adapter(lora, self._lora_targets, self._renames, self._ops)
        return replace(adapter, source=lora) if self._settings.ranks > 1 else adapter


def _hub_name(model: str) -> str | None:
    """Returns what a hub model's name has in common with its copies', or None for a path."""
    found = re.fullmatch(r"\w[\w.-]*/([\w.-]+)(:\S+)?", model)
    return COPY_MARKS.sub("", found[1].lower()) if found and not Path(model).exists() else None
