"""Finds `owner/repo:Q4_K_M` on the hub, with its projector."""

import re
from collections.abc import Sequence
from pathlib import Path

from glisk.checkpoint.gguf.file import SHARD, shard_names
from glisk.checkpoint.hub import asking_hub
from glisk.errors import ModelError

PROJECTOR_TYPES = ("f16", "f32", "q8_0")  # In order of preference. The first matches bf16 too.


def _model_files(names: Sequence[str], tag: str) -> list[str]:
    """Returns the shards of the model whose name is the shortest that ends in the tag."""
    ending = re.compile(rf"(.*[-_./])?{re.escape(tag)}(\.gguf)?", re.IGNORECASE)
    models = [name for name in names if "mmproj" not in name]
    found = [name for name in models if ending.fullmatch(SHARD.sub("", name))]
    return shard_names(min(found, key=lambda name: (len(name), name))) if found else []


def _projector(names: Sequence[str]) -> str | None:
    def rank(name: str) -> list[bool]:
        return [kind not in name.lower() for kind in PROJECTOR_TYPES]

    return min((name for name in names if "mmproj" in name), key=rank, default=None)


def download(repo: str, tag: str, revision: str | None) -> tuple[Path, Path | None]:
    """Returns the model's file and its projector's. Without a network, the cached ones will do."""
    from huggingface_hub import list_repo_files, snapshot_download

    offline = False
    with asking_hub(repo):
        try:
            names = list_repo_files(repo, revision=revision)
        except Exception:  # The hub client passes on those of several HTTP libraries.
            offline = True
            names = _downloaded(repo, revision)
            if not _model_files(names, tag):
                raise
    names = sorted(name for name in names if name.endswith(".gguf"))
    shards = _model_files(names, tag)
    if not shards:
        listed = ", ".join(names) or "none"
        raise ModelError(f"{repo} has no {tag} file; its GGUF files are: {listed}")
    projector = _projector(names)
    wanted = [*shards, projector] if projector else shards
    with asking_hub(repo):
        folder = snapshot_download(
            repo, revision=revision, allow_patterns=wanted, local_files_only=offline
        )
    return Path(folder, shards[0]), Path(folder, projector) if projector else None


def _downloaded(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(
            snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
        )
    except OSError:
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
