"""Finds a model's folder, downloading it if need be."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from glisk.errors import ModelError, one_line

SETTINGS = [
    "config.json",
    "*_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*.ttf",  # ERNIE paints the time onto frames.
    "model.safetensors.index.json",
]


def weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if not index.exists() or (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} is not a valid index of shards: {one_line(error)}") from error


def locate(
    model: str, revision: str | None, check: Callable[[Path], object], *, weights: bool = True
) -> Path:
    """`check` sees a hub model's small files, and may refuse it before its weights are fetched.

    A complete download is used without asking the hub, so starting needs no network.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ModelError(
            f"{model} is a file; give a .gguf file, or the folder that holds config.json"
        )
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise ModelError(f"there is no folder {model}, and it is not a hub name (owner/model)")

    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError as error:
        raise ModelError(f"{model} is neither a folder nor a valid hub name") from error
    if isinstance(cached, str) and _is_complete(Path(cached).parent):
        return Path(cached).parent
    folder = _download(model, revision, SETTINGS)
    if not (folder / "config.json").exists():
        raise ModelError(f"{model} has no config.json; for GGUF, add a type, like {model}:Q4_K_M")
    check(folder)
    return _download(model, revision, weight_files(folder)) if weights else folder


def _is_complete(folder: Path) -> bool:
    """Other programs share the hub's cache, and fetch only the files that they need."""
    needed = ["tokenizer.json", "tokenizer_config.json", *weight_files(folder)]
    sees = b'"vision_config"' in (folder / "config.json").read_bytes()
    has_processor = any(folder.glob("*processor_config.json"))
    return all((folder / name).exists() for name in needed) and (has_processor or not sees)


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with asking_hub(model):
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))


@contextlib.contextmanager
def asking_hub(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{model} is gated: accept its licence, then set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"there is no folder and no hub model named {model}") from error
    except Exception as error:  # The hub client passes on those of several HTTP libraries.
        raise ModelError(f"cannot download {model}: {one_line(error)}") from error
