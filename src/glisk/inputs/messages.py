"""Reads OpenAI-style messages into text and references to media. Nothing is decoded yet."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from glisk.errors import InputError
from glisk.inputs.modalities import MODALITIES
from glisk.media import files, urls
from glisk.media.blob import Blob

ROLES = {"system", "developer", "user", "assistant", "tool"}
# By a part's type: the kind of media, if the type says, and the keys that may hold it.
URL_PARTS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    **{
        part: (kind, keys)
        for kind, modality in MODALITIES.items()
        for part, keys in modality.url_parts.items()
    },
    "file": (None, ("file_data",)),
}
LOCAL_PARTS = {part: kind for kind, modality in MODALITIES.items() for part in modality.local_parts}
URL_SCHEMES = ("data:", "http://", "https://", "file:")


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    """Says which part of the input an error is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from error


@dataclass
class Media:
    where: str
    source: Blob | urls.Link | Image.Image
    stated_kind: str | None = None
    low_detail: bool = False
    page: int | None = None  # Of a document, if not all are wanted.

    @functools.cached_property
    def kind(self) -> str:
        """The stated kind, or else the one that the content shows. A link must be fetched first."""
        if self.stated_kind:
            return self.stated_kind
        if not isinstance(self.source, Blob):
            raise InputError("the URL has not been fetched")
        return files.kind_of(self.source)


@dataclass
class Turn:
    role: str
    content: str | list[str | Media]
    extras: dict[str, Any] = field(default_factory=dict)  # name, tool_calls and their like


@dataclass(frozen=True)
class Reader:
    """A `trusted` caller is the program itself, which may name any file. A client may not."""

    local_folder: Path | None
    trusted: bool

    def turns(self, messages: object) -> list[Turn]:
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("messages must be a list of one or more messages")
        return [self._turn(message, f"messages[{i}]") for i, message in enumerate(messages)]

    def local(self, value: object, where: str, kind: str | None = None) -> Media:
        """Reads a path, bytes, a PIL image or a URL."""
        if isinstance(value, str) and value.lower().startswith(URL_SCHEMES):
            with naming(where):
                return Media(where, urls.resolve(value, self.local_folder), kind)
        if isinstance(value, str | os.PathLike):
            return Media(os.fspath(value), Blob(Path(value)), kind)
        if isinstance(value, bytes | bytearray | memoryview):
            return Media(where, Blob(bytes(value)), kind)
        if isinstance(value, Image.Image) and kind != "video":
            return Media(where, value, "image")
        raise InputError(f"{where}: a {type(value).__name__} is not a path, bytes or a PIL image")

    def _turn(self, message: object, where: str) -> Turn:
        if not isinstance(message, Mapping):
            raise InputError(f"{where} must be an object with a role and content")
        role = message.get("role")
        if not isinstance(role, str) or role not in ROLES:
            raise InputError(f"{where}.role must be system, developer, user, assistant or tool")
        extras = _extras(message, where)
        content = message.get("content")
        if content is None and role == "assistant":
            content = message.get("refusal") or ""
        if isinstance(content, list | tuple):
            content = [self._part(part, f"{where}.content[{i}]") for i, part in enumerate(content)]
        elif not isinstance(content, str):
            raise InputError(f"{where}.content must be a string or a list of parts")
        return Turn("system" if role == "developer" else role, content, extras)

    def _part(self, part: object, where: str) -> str | Media:
        if isinstance(part, str):
            return part
        if not isinstance(part, Mapping):
            if self.trusted:
                return self.local(part, where)
            raise InputError(f"{where} must be an object with a type")
        implied = next((key for key in ("text", *URL_PARTS) if key in part), None)
        kind = str(part.get("type") or implied)
        value = part.get(kind)
        if kind in ("text", "refusal"):
            if not isinstance(value, str):
                raise InputError(f"{where}.{kind} must be a string")
            return value
        if kind in URL_PARTS:
            return self._url_part(kind, value, where)
        if kind in LOCAL_PARTS and self.trusted:
            value = value or part.get("path") or part.get("url")
            return self.local(value, where, LOCAL_PARTS[kind])
        raise InputError(
            f"{where}: parts of type {kind!r:.40} are not supported; these are: text, "
            + ", ".join(URL_PARTS)
        )

    def _url_part(self, name: str, value: object, where: str) -> Media:
        kind, keys = URL_PARTS[name]
        holder = value if isinstance(value, Mapping) else {keys[0]: value}
        source = next((holder[key] for key in keys if holder.get(key) is not None), None)
        detail = holder.get("detail") or "auto"
        if detail not in ("auto", "low", "high", "original"):
            raise InputError(f"{where}.{name}.detail must be auto, low or high")
        if isinstance(source, str):
            with naming(where):
                media = Media(where, urls.resolve(source, self.local_folder), kind)
        elif self.trusted and source is not None:
            media = self.local(source, where, kind)
        else:
            stored = "; file_id is not supported" if "file_id" in holder else ""
            raise InputError(f"{where}.{name} needs a string as its {keys[0]}{stored}")
        media.low_detail = detail == "low"
        return media


def _extras(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Returns a message's fields for the template, apart from its role and content."""
    for name in ("audio", "function_call"):
        if message.get(name):
            raise InputError(f"{where}.{name} is not supported")
    extras: dict[str, Any] = {
        key: message[key] for key in ("name", "tool_call_id") if isinstance(message.get(key), str)
    }
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if isinstance(reasoning, str):
        extras["reasoning_content"] = reasoning  # The template decides whether to show it again.
    if message.get("tool_calls"):
        if message["role"] != "assistant":
            raise InputError(f"{where}: only the assistant makes tool_calls")
        extras["tool_calls"] = _tool_calls(message["tool_calls"], f"{where}.tool_calls")
    return extras


def _tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    """Reads calls for a template, which expects arguments as an object and not as JSON text."""
    complaint = f"{where} must be a list of calls, each with a function that has a name"
    if not isinstance(calls, Sequence):
        raise InputError(complaint)
    read = []
    for call in calls:
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise InputError(complaint)
        arguments: Any = function.get("arguments") or {}
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            arguments = json.loads(arguments)
        function = {"name": function["name"], "arguments": arguments}
        read.append({"id": str(call.get("id", "")), "type": "function", "function": function})
    return read
