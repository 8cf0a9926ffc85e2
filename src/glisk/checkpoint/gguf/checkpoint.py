"""A model file and its projector, as one `Checkpoint`."""

import difflib
import json
import logging
from pathlib import Path

from glisk.checkpoint.folder import Checkpoint, Json
from glisk.checkpoint.gguf import projector, text
from glisk.checkpoint.gguf.file import GgufFile, read
from glisk.checkpoint.gguf.vocabulary import tokenizer_json
from glisk.checkpoint.tensors import Tensors
from glisk.errors import ModelError, one_line

log = logging.getLogger(__name__)

# The file has room for one end token, where the original may have listed several.
TURN_ENDS = {"<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>", "<|eot_id|>", "<|eom_id|>"}
SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING |= {"penalty_repeat": "repetition_penalty"}


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path, mmproj: Path | None) -> None:
        self.path, self._model = path, read(path)
        try:
            self._seeing = _given(mmproj, self._model) if mmproj else _beside(path, self._model)
            self._files = self._settings()
        except (KeyError, TypeError, IndexError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
            raise ModelError(f"{path} or its projector is not usable: {cause}") from error
        self.config = self._files["config.json"]

    def _settings(self) -> dict[str, Json]:
        about, config = self._model.metadata, text.settings(self._model)
        words = text.under(about, "tokenizer.ggml.")
        ids = {name: words.get(f"{name}_token_id") for name in ("bos", "eos", "eot", "eom")}
        named = {f"{name}_token": words["tokens"][i] for name, i in ids.items() if i is not None}
        ends = [i for i, token in enumerate(words["tokens"]) if token in TURN_ENDS]
        sampling = text.under(about, "general.sampling.")
        generation = {ours: sampling[key] for key, ours in SAMPLING.items() if key in sampling}
        self._vision = vision = self._seeing and projector.vision(self._seeing, self._model)
        return {
            "config.json": vision.config | {"text_config": config} if vision else config,
            "generation_config.json": generation
            | {"eos_token_id": [*ends, ids["eot"], ids["eom"]]},
            "tokenizer_config.json": named
            | {"chat_template": about.get("tokenizer.chat_template")},
            "preprocessor_config.json": vision.image if vision else {},
            "video_preprocessor_config.json": vision.video if vision else {},
        }

    def text(self, name: str, *, required: bool = False) -> str | None:
        if name != "tokenizer.json":
            return json.dumps(self._files[name]) if name in self._files else None
        try:
            return tokenizer_json(text.under(self._model.metadata, "tokenizer.ggml."))
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise ModelError(f"{self.path}: {one_line(error)}") from error

    def tensors(self) -> Tensors:
        vision = self._vision
        named = text.tensors(self._model, vision.text_prefix if vision else "model")
        files = self._model.paths + (self._seeing.paths if self._seeing else [])
        return Tensors(self.path, files, named | (vision.tensors if vision else {}))


def _given(path: Path, model: GgufFile) -> GgufFile:
    file = read(path)
    if reason := projector.mismatch(file, model):
        raise ModelError(f"{path} is not a projector for {model.paths[0].name}: {reason}")
    return file


def _beside(path: Path, model: GgufFile) -> GgufFile | None:
    """Of the projectors that fit, the one whose model's name, and then whose own, is most alike."""
    fitting = []
    for candidate in sorted(path.parent.glob("*mmproj*.gguf")):
        file = read(candidate)
        if reason := projector.mismatch(file, model):
            log.warning("Not using %s: %s.", candidate, reason)
        else:
            fitting.append(file)

    def likeness(file: GgufFile) -> list[float]:
        names = [(f.metadata.get("general.name", ""), f.paths[0].name) for f in (file, model)]
        return [difflib.SequenceMatcher(None, *pair).ratio() for pair in zip(*names, strict=True)]

    if best := max(fitting, key=likeness, default=None):
        log.info("Using the projector %s", best.paths[0])
    return best
