"""A model file and its projector, as one `Checkpoint`."""

import functools
import json
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

import numpy as np

from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.gguf import projector, text
from glisk.checkpoint.gguf.file import GgufFile, read_gguf
from glisk.checkpoint.gguf.support import GgufSupport
from glisk.checkpoint.gguf.vocabulary import ADDED, CONTROL, tokenizer_json
from glisk.checkpoint.stored import StoredTensor, TensorOrigin
from glisk.checkpoint.tensors import Tensors
from glisk.errors import ModelError, one_line
from glisk.utils.types import Json

# The file has room for one end token, where the original may have listed several.
TURN_ENDS = {"<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>", "<|eot_id|>", "<|eom_id|>"}
TURN_STARTS = {"<|im_start|>", "<|start_header_id|>", "<|end_header_id|>"}
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufCheckpoint(Checkpoint):
    """A `Checkpoint` that presents GGUF files as the folder that they were converted from."""

    def __init__(self, path: Path, mmproj: Path | None, support: GgufSupport) -> None:
        self.path = path
        self._model = read_gguf(path)
        self._architecture = text.architecture_of(self._model, support.architectures)
        self._projector: GgufFile | None
        try:
            if mmproj:
                self._projector = projector.open_given(mmproj, self._model, support.projectors)
            else:
                self._projector = projector.find_beside(self._model, support.projectors)
            self._vision = None
            if self._projector:
                self._vision = projector.convert(self._projector, self._model, support.projectors)
            self._files = self._settings_files()
        except (KeyError, TypeError, IndexError, ValueError, ZeroDivisionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
            raise ModelError(f"{path} or its projector is not usable: {cause}") from error
        self.config = self._files["config.json"]

    def text(self, name: str, *, required: bool = False) -> str | None:
        return json.dumps(self._files[name]) if name in self._files else None

    def tokenizer_json(self) -> str:
        try:
            return tokenizer_json(self._vocabulary)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise ModelError(f"{self.path}: {one_line(error)}") from error

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        typed = zip(self._vocabulary["tokens"], self._vocabulary["token_type"], strict=True)
        return {index: token for index, (token, kind) in enumerate(typed) if kind in ADDED}

    @functools.cached_property
    def _vocabulary(self) -> Json:
        """The file's vocabulary, with markers as control tokens whatever their type there."""
        vocabulary = self._model.section("tokenizer.ggml")
        markers = {*self._end_tokens, *TURN_STARTS, *self._architecture.control_tokens}
        typed = zip(vocabulary["tokens"], vocabulary["token_type"], strict=True)
        types = [CONTROL if text in markers and kind not in ADDED else kind for text, kind in typed]
        return vocabulary | {"token_type": types}

    @property
    def _end_tokens(self) -> set[str]:
        return {*TURN_ENDS, *self._architecture.end_tokens}

    def tensors(self) -> Tensors:
        if self._projector is None or self._vision is None:
            return Tensors(self.path, self._model.shards, self._text_tensors("model"))
        named = self._text_tensors(self._vision.text_prefix)
        files = self._model.shards + self._projector.shards
        return Tensors(self.path, files, named | self._vision.tensors)

    def _text_tensors(self, prefix: str) -> dict[str, StoredTensor]:
        """Returns the decoder's tensors. Rows that the converter reordered stay so, and their
        origin tells an adapter to follow.
        """
        named = text.tensors(self._model, self._architecture, prefix)
        order = self._architecture.head_order(self.config.get("text_config") or self.config)
        for name, tensor in named.items():
            if order is not None and name.endswith(("q_proj.weight", "k_proj.weight")):
                rows = np.arange(tensor.shape[0]).reshape(-1, len(order))[:, order].ravel()
                origin = TensorOrigin(name, tensor.shape, itemgetter(rows))
                named[name] = replace(tensor, origin=origin)
        return named

    def _settings_files(self) -> dict[str, Json]:
        config = text.config(self._model, self._architecture)
        vision = self._vision
        if vision:
            config = vision.config | {"text_config": config}
        if text.is_reranker(self._model):
            config["classifier_from_token"] = ["no", "yes"]
        return {
            "config.json": config,
            "generation_config.json": self._generation_config(),
            "tokenizer_config.json": self._tokenizer_config(),
            "preprocessor_config.json": vision.image_processor if vision else {},
            "video_preprocessor_config.json": vision.video_processor if vision else {},
        }

    def _generation_config(self) -> Json:
        vocabulary = self._model.section("tokenizer.ggml")
        texts = self._end_tokens
        ends = [index for index, token in enumerate(vocabulary["tokens"]) if token in texts]
        ends += [vocabulary[key] for key in ("eot_token_id", "eom_token_id") if key in vocabulary]
        sampling = self._model.section("general.sampling")
        config = {ours: sampling[key] for key, ours in SAMPLING_KEYS.items() if key in sampling}
        if config.keys() - {"repetition_penalty"}:  # The file does not record this.
            config["do_sample"] = True
        if suppressed := vocabulary.get("suppress_tokens"):
            config["suppress_tokens"] = suppressed
        return config | {"eos_token_id": ends}

    def _tokenizer_config(self) -> Json:
        vocabulary = self._model.section("tokenizer.ggml")
        config = {"chat_template": self._model.metadata.get("tokenizer.chat_template")}
        for name in ("bos", "eos", "eot", "eom"):
            if (index := vocabulary.get(f"{name}_token_id")) is not None:
                config[f"{name}_token"] = vocabulary["tokens"][index]
        return config
