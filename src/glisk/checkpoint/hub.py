"""Finds a model's folder, downloading it if need be.

Other programs share the hub's cache, and fetch only the files that they need. So a cached snapshot
counts as whole only by the hub's own list of its files. That list is kept in the model's cache
folder as glisk/COMMIT.json, which holds {"version": 1, "files": [...]}, and later starts need no
network.
"""

import contextlib
import json
import logging
import math
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from glisk.checkpoint.tensors import EMBEDDING_TABLES
from glisk.errors import ModelError, one_line
from glisk.utils.atomic import write_atomically
from glisk.utils.types import Footprint

log = logging.getLogger(__name__)

CONFIG_FILES = [
    "config.json",
    "*_config.json",
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*.ttf",  # ERNIE draws the time onto frames.
    "model.safetensors.index.json",
    "modules.json",
    "config_sentence_transformers.json",
]
MODULE_FILES = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")  # Of sentence-transformers.
# In place of tokenizer.json.
VOCABULARIES = ["tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"]
SINGLE_FILE = "model.safetensors"
LIST_VERSION = 1
LIST_SECONDS = 5  # How long the hub may take to answer, if there is a cached copy.
PACKED_WORDS = ("qweight", "weight_packed")


class NoSafetensorsError(ModelError):
    """A repository has no safetensors model. It may have GGUF files instead."""


def weight_files(folder: Path, listed: Sequence[str] = ()) -> list[str]:
    """Returns the names of a model's weight files. A single file that is here, or `listed` on the
    hub, comes before an index of shards, which may be stale.
    """
    index = folder / "model.safetensors.index.json"
    if not index.exists() or SINGLE_FILE in listed or (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} is not a valid index of shards: {one_line(error)}") from error


def has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in weight_files(folder))


def locate(
    model: str, revision: str | None, check: Callable[[Path], object], *, weights: bool = True
) -> Path:
    """Returns the folder of a path or a hub name. `check` is called with a hub model's folder once
    the small files are there, and may refuse the model before its weights are fetched.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        advice = "give a .gguf file, or the folder that holds config.json"
        raise ModelError(f"{model} is a file; {advice}")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise ModelError(f"there is no folder {model}, and it is not a hub name (owner/model)")
    folder = _snapshot_with_config(model, revision)
    names = listed_files(model, folder, has_weights=has_weights(folder))
    if _has_only_gguf(names):
        raise NoSafetensorsError(model)
    wanted = CONFIG_FILES if "tokenizer.json" in names else [*CONFIG_FILES, *VOCABULARIES]
    settings = [name for name in names if any(fnmatch(name, pattern) for pattern in wanted)]
    download_missing(model, folder, [name for name in settings if "/" not in name])
    download_missing(model, folder, list(filter(MODULE_FILES.fullmatch, names)))
    check(folder)
    if weights and not has_weights(folder):
        # One that the hub does not have is reported when the weights are opened.
        download_missing(model, folder, [n for n in weight_files(folder, names) if n in names])
    return folder


def footprint(model: str, snapshot: Path, unused: Sequence[str]) -> Footprint | None:
    """Returns a hub model's size from the headers of its weights, or None if the hub does not give
    them. Tensors with `unused` in their names do not count. Raises if the disk has no room.
    """
    from huggingface_hub import parse_safetensors_file_metadata

    tensors: dict[str, Any] = {}
    missing_bytes = 0
    for file in weight_files(snapshot, _kept_list(snapshot) or ()):
        try:
            with hub_errors(model):
                found = parse_safetensors_file_metadata(model, file, revision=snapshot.name).tensors
        except ModelError as error:
            log.info("The model's size is not known beforehand: %s", error)
            return None
        tensors |= {name: found[name] for name in found if not any(u in name for u in unused)}
        if not (snapshot / file).exists():
            missing_bytes += max((tensor.data_offsets[1] for tensor in found.values()), default=0)
    require_disk_space(model, missing_bytes)
    sizes = {name: math.prod(tensor.shape) for name, tensor in tensors.items()}
    words = sum(size for name, size in sizes.items() if name.endswith(PACKED_WORDS))
    looked_up = sum(size for name, size in sizes.items() if EMBEDDING_TABLES in name)
    float8 = sum(sizes[name] for name, tensor in tensors.items() if tensor.dtype.startswith("F8_"))
    # Eight codes of 4 bits take no less room than a word's four of 8.
    return Footprint(sum(sizes.values()) + 7 * words, 8 * words, looked_up, float8)


def require_disk_space(model: str, size: int) -> None:
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    if size > free:
        raise ModelError(
            f"{model} takes {size / 1e9:.1f} GB, and {cache} has room for {free / 1e9:.1f} GB; "
            "set HF_HOME to a folder on another disk"
        )


def repository_folder(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"


def cached_folder(model: str, revision: str | None) -> Path | None:
    """Returns the cache's snapshot of this revision, whatever files it has."""
    repo = repository_folder(model)
    commit = revision or "main"
    with contextlib.suppress(OSError):
        commit = (repo / "refs" / commit).read_text().strip()
    folder = repo / "snapshots" / commit
    return folder if folder.is_dir() else None


def listed_files(model: str, snapshot: Path, *, has_weights: bool) -> list[str]:
    """Returns the hub's list of a snapshot's files. If the hub does not answer and the weights are
    here, it warns and returns none, so that a machine without a network still starts.
    """
    if kept := _kept_list(snapshot):
        return kept
    from huggingface_hub import model_info  # Its import takes a quarter of a second.

    try:
        with hub_errors(model):
            timeout = LIST_SECONDS if has_weights else None
            listed = model_info(model, revision=snapshot.name, timeout=timeout).siblings or []
    except ModelError as error:
        if not has_weights:
            raise
        log.warning("Using the cached files, which could not be checked for gaps: %s", error)
        return []
    names = [file.rfilename for file in listed]
    keep_list(snapshot, names)
    return names


def keep_list(snapshot: Path, names: list[str]) -> None:
    """Stores the hub's list of a snapshot's files, for later starts."""
    with contextlib.suppress(OSError):  # The cache may be read-only.
        _list_path(snapshot).parent.mkdir(exist_ok=True)
        content = json.dumps({"version": LIST_VERSION, "files": names}).encode()
        write_atomically(_list_path(snapshot), [content])


def _has_only_gguf(names: Sequence[str]) -> bool:
    suffixes = {Path(name).suffix for name in names}
    return ".gguf" in suffixes and ".safetensors" not in suffixes


def _snapshot_with_config(model: str, revision: str | None) -> Path:
    """Returns a snapshot's folder, which is named for its commit. If the cache has none that is of
    use, this begins one by downloading config.json.
    """
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(model)
    except ValueError as error:
        raise ModelError(f"{model} is neither a folder nor a valid hub name") from error
    if cached := cached_folder(model, revision):
        listed = _kept_list(cached) or []
        if _has_only_gguf(listed):
            raise NoSafetensorsError(model)
        # Another program may have begun a snapshot whose commit the hub no longer has.
        if (cached / "config.json").is_file() and (listed or has_weights(cached)):
            return cached
    from huggingface_hub import errors, hf_hub_download

    with hub_errors(model):
        try:
            return Path(hf_hub_download(model, "config.json", revision=revision)).parent
        except errors.LocalEntryNotFoundError:  # The hub cannot be reached.
            raise
        except errors.EntryNotFoundError:
            pass
    raise NoSafetensorsError(model)


def _list_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / "glisk" / f"{snapshot.name}.json"


def _kept_list(snapshot: Path) -> list[str] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(_list_path(snapshot).read_bytes())
        if kept["version"] == LIST_VERSION:
            return list(kept["files"])
    return None


def download_missing(model: str, snapshot: Path, names: list[str]) -> None:
    if missing := [name for name in names if not (snapshot / name).exists()]:
        from huggingface_hub import snapshot_download

        with hub_errors(model):
            snapshot_download(model, revision=snapshot.name, allow_patterns=missing)
        require_downloaded(model, snapshot, missing)


def require_downloaded(model: str, snapshot: Path, names: Sequence[str]) -> None:
    """Checks a download. If the hub does not answer, its client returns what is cached instead."""
    if missing := [name for name in names if not (snapshot / name).exists()]:
        raise ModelError(
            f"cannot download {model}: the hub did not send {missing[0]}; check the network and "
            "HF_HUB_OFFLINE, or try again later"
        )


@contextlib.contextmanager
def hub_errors(model: str) -> Iterator[None]:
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
