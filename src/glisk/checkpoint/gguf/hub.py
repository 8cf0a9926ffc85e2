"""Finds `owner/repo:Q4_K_M` on the hub, with its projector."""

import re
from collections.abc import Sequence
from pathlib import Path

from glisk.checkpoint.gguf.file import SHARD, shard_names
from glisk.checkpoint.hub import asking_hub
from glisk.errors import ModelError

PROJECTOR_TYPES = ("f16", "f32", "q8_0")  # In order of preference. The first matches bf16 too.


def _model_files(names: Sequence[str], tag: str) -> list[str]:
    ending = re.compile(rf"(.*[-_./])?{re.escape(tag)}(\.gguf)?", re.IGNORECASE)
    found = [n for n in names if "mmproj" not in n and ending.fullmatch(SHARD.sub("", n))]
    return shard_names(min(found, key=lambda name: (len(name), name))) if found else []


def _projector(names: Sequence[str]) -> list[str]:
    def rank(name: str) -> list[bool]:
        return [kind not in name.lower() for kind in PROJECTOR_TYPES]

    return sorted((name for name in names if "mmproj" in name), key=rank)[:1]


def download(repo: str, tag: str, revision: str | None) -> tuple[Path, Path | None]:
    """The model's file and its projector's. Without a network, what is downloaded will do."""
    from huggingface_hub import list_repo_files, snapshot_download

    with asking_hub(repo):
        try:
            names, offline = list_repo_files(repo, revision=revision), False
        except Exception as error:  # The hub client passes on those of several HTTP libraries.
            names, offline = _downloaded(repo, revision), True
            if not _model_files(names, tag):
                raise error from None
    names = sorted(name for name in names if name.endswith(".gguf"))
    model, projector = _model_files(names, tag), _projector(names)
    if not model:
        raise ModelError(
            f"{repo} has no {tag} file; its GGUF files are: {', '.join(names) or 'none'}"
        )
    with asking_hub(repo):
        wanted = model + projector
        folder = Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=wanted, local_files_only=offline
            )
        )
    return folder / model[0], folder / projector[0] if projector else None


def _downloaded(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(
            snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
        )
    except OSError:
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
