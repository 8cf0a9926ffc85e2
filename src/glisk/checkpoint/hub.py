"""Finds a model's folder, downloading it if need be.

Other programs share the hub's cache, and fetch only the files that they need. So a cached snapshot
counts as whole only by the hub's own list of its files. That list is kept in the model's cache
folder as glisk/COMMIT.json, which holds {"version": 1, "files": [...]}, and later starts need no
network.
"""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from glisk.atomic import write_atomically
from glisk.errors import ModelError, one_line

log = logging.getLogger(__name__)

SETTINGS = [
    "config.json",
    "*_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*.ttf",  # ERNIE paints the time onto frames.
    "model.safetensors.index.json",
]
LIST_VERSION = 1
LIST_SECONDS = 5  # For the hub to answer, where there is a cached copy to fall back on.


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
    """Returns the folder of a path or a hub name. `check` sees a hub model's small files, and may
    refuse the model before its weights are fetched.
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
    folder = _cached_snapshot(model, revision) or _download_config(model, revision)
    names = _kept_list(folder) or _ask_for_list(model, folder)
    settings = [name for name in names if any(fnmatch(name, pattern) for pattern in SETTINGS)]
    _download_missing(model, folder, [name for name in settings if "/" not in name])
    check(folder)
    if weights:
        _download_missing(model, folder, weight_files(folder))
    return folder


def _cached_snapshot(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError as error:
        raise ModelError(f"{model} is neither a folder nor a valid hub name") from error
    return Path(config).parent if isinstance(config, str) else None


def _download_config(model: str, revision: str | None) -> Path:
    """Returns the new snapshot's folder, which is named for its commit."""
    from huggingface_hub import errors, hf_hub_download

    with asking_hub(model):
        try:
            return Path(hf_hub_download(model, "config.json", revision=revision)).parent
        except errors.LocalEntryNotFoundError:  # The hub cannot be reached.
            raise
        except errors.EntryNotFoundError:
            pass
    raise ModelError(f"{model} has no config.json; for GGUF, add a type, like {model}:Q4_K_M")


def _list_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / "glisk" / f"{snapshot.name}.json"


def _kept_list(snapshot: Path) -> list[str] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(_list_path(snapshot).read_bytes())
        if kept["version"] == LIST_VERSION:
            return list(kept["files"])
    return None


def _ask_for_list(model: str, snapshot: Path) -> list[str]:
    """Returns the snapshot's files, and keeps the list. If the hub does not answer and the weights
    are here, it warns and returns none, so that a machine without a network still starts.
    """
    from huggingface_hub import model_info

    has_weights = all((snapshot / name).exists() for name in weight_files(snapshot))
    try:
        with asking_hub(model):
            timeout = LIST_SECONDS if has_weights else None
            listed = model_info(model, revision=snapshot.name, timeout=timeout).siblings or []
    except ModelError as error:
        if not has_weights:
            raise
        log.warning("Using the cached files, which could not be checked for gaps: %s", error)
        return []
    names = [file.rfilename for file in listed]
    with contextlib.suppress(OSError):  # The cache may be read-only.
        _list_path(snapshot).parent.mkdir(exist_ok=True)
        content = json.dumps({"version": LIST_VERSION, "files": names}).encode()
        write_atomically(_list_path(snapshot), [content])
    return names


def _download_missing(model: str, snapshot: Path, names: list[str]) -> None:
    from huggingface_hub import snapshot_download

    if missing := [name for name in names if not (snapshot / name).exists()]:
        with asking_hub(model):
            snapshot_download(model, revision=snapshot.name, allow_patterns=missing)


@contextlib.contextmanager
def asking_hub(model: str) -> Iterator[None]:
    """Turns the hub client's errors into `ModelError`."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{model} is gated: accept its licence, then set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"there is no folder and no hub model named {model}") from error
    except Exception as error:  # The hub client passes on those of several HTTP libraries.
        raise ModelError(f"cannot download {model}: {one_line(error)}") from error
