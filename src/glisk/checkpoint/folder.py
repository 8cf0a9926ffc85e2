"""A checkpoint in transformers' layout: a folder of settings, a tokenizer and weights."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from glisk.checkpoint.safetensors import open_folder
from glisk.checkpoint.tensors import Tensors
from glisk.errors import ModelError, one_line
from glisk.utils.types import Json

PROCESSOR_FILES = {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}
ADDED_TOKENS_KEY = re.compile(r'"added_tokens"\s*:\s*(?=\[)')
ROPE_KEYS = ("rope_scaling", "rope_parameters")


def read_json(path: Path) -> Json:
    return _json_object(_read_text(path), path)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or one_line(error)
        raise ModelError(f"cannot read {path}: {reason}") from error


def _json_object(text: str, path: Path) -> Json:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} is not a JSON object")
    return content


def _overlaid(config: Json, changes: Mapping[str, Any]) -> Json:
    """Returns a copy of the config with these changes, merging nested sections."""
    result = dict(config)
    for key, value in changes.items():
        if key in ROPE_KEYS:  # They are two names for one thing.
            key = next((name for name in ROPE_KEYS if config.get(name)), key)
        is_section = isinstance(value, Mapping) and isinstance(config.get(key), dict)
        result[key] = _overlaid(config[key], value) if is_section else value
    return result


class Checkpoint:
    """A model's folder, from which settings, the tokenizer and tensors are read on demand."""

    _small_tokenizer: str | None = None

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.config = self.json("config.json", required=True)

    def override(self, changes: Mapping[str, Any]) -> None:
        """Applies `hf_overrides`. A key that only the decoder has may be given at the top."""
        if text := self.config.get("text_config"):
            keys = (changes.keys() - self.config.keys()) & {*text, *ROPE_KEYS}
            inner = {key: changes[key] for key in keys}
            self.config = _overlaid(self.config, {"text_config": inner})
        self.config = _overlaid(self.config, changes)

    def tensors(self) -> Tensors:
        return open_folder(self.path, self.config)

    def text(self, name: str, *, required: bool = False) -> str | None:
        """Returns a file's text, or None if the file is absent and not `required`."""
        path = self.path / name
        return _read_text(path) if required or path.exists() else None

    def json(self, name: str, *, required: bool = False) -> Json:
        """Returns a file's JSON object, which is empty if the file is absent and not `required`."""
        text = self.text(name, required=required)
        return {} if text is None else _json_object(text, self.path / name)

    def processor(self, part: str, *, like_images: bool = True) -> Json:
        """Returns the "image" or "video" processor's settings, from either of two files. If video
        has none, it gets the image processor's with `like_images`, and otherwise none.
        """
        combined = self.json("processor_config.json").get(f"{part}_processor")
        found = combined or self.json(PROCESSOR_FILES[part])
        if not found and part == "video":
            return self.processor("image") if like_images else {}
        if not found:
            raise ModelError(f"{self.path} has no preprocessor_config.json")
        return {key: value for key, value in found.items() if value is not None}

    def chat_template(self) -> str | None:
        template = (
            self.text("chat_template.jinja")
            or self.json("chat_template.json").get("chat_template")
            or self.json("tokenizer_config.json").get("chat_template")
        )
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}.get("default")
        return template

    def tokenizer_json(self) -> str:
        """Returns the text of tokenizer.json, or makes it from a vocabulary in another form."""
        made = self._small_tokenizer or self._converted_tokenizer
        return made or self.text("tokenizer.json", required=True) or ""

    def limit_vocabulary(self, texts: Iterable[str]) -> None:
        """Allows a tokenizer that loads sooner, and is right only for these texts."""
        from glisk.checkpoint import small_vocabulary

        self._small_tokenizer = small_vocabulary.tokenizer_for(texts, self.path / "tokenizer.json")

    def _tokenizer_settings(self) -> Json:
        return self.json("special_tokens_map.json") | self.json("tokenizer_config.json")

    def _listed_tokens(self) -> tuple[dict[int, str], set[str]]:
        """Returns the added tokens that the settings list, by id, and the special ones."""
        settings = self._tokenizer_settings()
        described = settings.get("added_tokens_decoder") or {}
        added = {index: text for text, index in self.json("added_tokens.json").items()}
        added |= {int(index): token["content"] for index, token in described.items()}
        special = {token["content"] for token in described.values() if token.get("special")}
        special |= {*self.named_tokens().values()}
        listed = settings.get("additional_special_tokens") or ()
        return added, special | {token for token in listed if isinstance(token, str)}

    def _vocabulary_file(self) -> str | None:
        """Returns the name of the file that stands in for a missing tokenizer.json, if any."""
        if (self.path / "tokenizer.json").exists():
            return None
        for name in ("tokenizer.model", "tiktoken.model"):
            if (self.path / name).is_file():
                return name
        kind = str(self._tokenizer_settings().get("tokenizer_class"))
        return "merges.txt" if kind.startswith("Qwen2Tokenizer") else None

    @functools.cached_property
    def _converted_tokenizer(self) -> str | None:
        if (name := self._vocabulary_file()) is None:
            return None
        from glisk.checkpoint import vocabularies

        vocabulary = self.json("vocab.json", required=True) if name == "merges.txt" else {}
        text = "" if name == "tokenizer.model" else self.text(name, required=True) or ""
        adds_bos = bool(self._tokenizer_settings().get("add_bos_token"))
        added, special = self._listed_tokens()
        try:
            if name == "merges.txt":
                return vocabularies.from_merges(vocabulary, text, added, special)
            if name == "tiktoken.model":
                return vocabularies.from_ranks(text, added, special)
            model = (self.path / name).read_bytes()
            return vocabularies.from_sentencepiece(model, added, special, adds_bos=adds_bos)
        except Exception as error:  # Neither protobuf nor tokenizers raises anything narrower.
            raise ModelError(f"cannot read {self.path / name}: {one_line(error)}") from error

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        """The tokenizer's added tokens, by id."""
        source = self.tokenizer_json()
        try:
            # Only this list is parsed, because the whole file may have tens of megabytes.
            if key := ADDED_TOKENS_KEY.search(source):
                listed, _ = json.JSONDecoder().raw_decode(source, key.end())
            else:
                listed = json.loads(source)["added_tokens"]
        except ValueError as error:
            raise ModelError(f"{self.path}/tokenizer.json is not valid JSON: {error}") from error
        return {token["id"]: token["content"] for token in listed}

    def token_texts(self, default_ids: Mapping[str, int], config: Json | None = None) -> list[str]:
        """Returns the text of the tokens whose ids the configuration has under these keys."""
        ids = [(config or self.config).get(key, default) for key, default in default_ids.items()]
        if missing := set(ids) - self.added_tokens.keys():
            raise ModelError(f"the tokenizer of {self.path} has no added token {min(missing)}")
        return [self.added_tokens[i] for i in ids]

    def end_ids(self) -> set[int]:
        """Returns the tokens that end an answer, by any of the model's settings."""
        text = self.config.get("text_config") or {}
        ends = set()
        for source in (self.json("generation_config.json"), self.config, text):
            listed = source.get("eos_token_id")
            ends |= set(listed if isinstance(listed, list) else [listed])
        return {token for token in ends if token is not None}

    def named_tokens(self) -> dict[str, str]:
        """Returns bos_token, eos_token and their like, which templates refer to."""
        settings = self._tokenizer_settings()
        if isinstance(extra := settings.get("extra_special_tokens"), dict):
            settings |= extra
        texts = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token")
        }
        return {name: text for name, text in texts.items() if isinstance(text, str)}
