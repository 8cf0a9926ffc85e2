"""Finds `owner/repo:Q4_K_M` on the hub, with its projector. The choice of file is llama.cpp's."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from glisk.checkpoint import hub
from glisk.checkpoint.gguf.file import shard_names
from glisk.errors import ModelError
from glisk.utils.types import Footprint, Json

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
NOT_MODELS = ("imatrix", "mmproj", "mtp-", "eagle3-", "dflash-", "dspark-")
PROJECTOR_TYPES = ("f16", "f32", "q8_0")  # In order of preference. The first matches bf16 too.
MOSTLY_CODES = re.compile("Q4_[01K]", re.IGNORECASE)

CheckProjector: TypeAlias = Callable[[Path], None]


class GgufSelection(NamedTuple):
    shards: list[str]
    projector: str | None

    @property
    def files(self) -> list[str]:
        return [*self.shards, self.projector] if self.projector else self.shards

    def within(self, folder: Path) -> tuple[Path, Path | None]:
        return folder / self.shards[0], folder / self.projector if self.projector else None


def choose(names: Sequence[str], tag: str) -> GgufSelection | None:
    """Picks a model's files by a tag, which is a whole word of a name or a file's name. Without one
    it tries the default tags, and then takes any model.
    """
    names = sorted(name for name in names if name.endswith(".gguf"))
    models = [name for name in names if not any(word in Path(name).name for word in NOT_MODELS)]
    tags = [tag] if tag else DEFAULT_TAGS
    patterns = [rf"(^|[-._/]){re.escape(word)}([-.]|$)" for word in tags]
    for pattern in patterns if tag else [*patterns, ""]:
        if found := [name for name in models if re.search(pattern, name, re.IGNORECASE)]:
            return GgufSelection(shard_names(min(found, key=len)), _projector(names))
    return None


def _projector(names: Sequence[str]) -> str | None:
    def preference(name: str) -> list[bool]:
        return [kind not in name.lower() for kind in PROJECTOR_TYPES]

    return min((name for name in names if "mmproj" in name), key=preference, default=None)


def cached(
    repo: str, tag: str, revision: str | None, check_projector: CheckProjector | None
) -> tuple[Path, Path | None] | None:
    """Returns what `download` would, if the model's file is in the hub's cache."""
    folder = hub.cached_folder(repo, revision)
    if folder is None:
        return None
    present = choose([p.relative_to(folder).as_posix() for p in folder.rglob("*.gguf")], tag)
    if present is None or not all((folder / name).exists() for name in present.shards):
        return None
    projector = None
    if check_projector:
        listed = hub.listed_files(repo, folder, has_weights=True)
        projector = _projector(sorted(listed)) or present.projector
    return _complete(repo, folder, GgufSelection(present.shards, projector), check_projector)


def download(
    repo: str,
    tag: str,
    revision: str | None,
    check: Callable[[str | None, Footprint | None], None],
    check_projector: CheckProjector | None,
) -> tuple[Path, Path | None]:
    """Returns the model's file and its projector's. Before they are fetched, `check` is called with
    the architecture and size that the hub gives, and may refuse the model. Without
    `check_projector`, no projector is fetched.
    """
    from huggingface_hub import model_info, snapshot_download

    with hub.hub_errors(repo):
        info = model_info(repo, revision=revision, files_metadata=True)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    choice = choose(list(sizes), tag)
    if choice is None:
        listed = ", ".join(sorted(name for name in sizes if name.endswith(".gguf"))) or "none"
        wanted = f"{tag} file" if tag else "safetensors weights and no GGUF model"
        raise ModelError(f"{repo} has no {wanted}; its GGUF files are: {listed}")
    if not check_projector:
        choice = GgufSelection(choice.shards, None)
    summary: Json = info.gguf or {}
    total = summary.get("total") or 0
    four_bit = total if MOSTLY_CODES.search(choice.shards[0]) else 0
    check(summary.get("architecture"), Footprint(total, four_bit) if total else None)
    hub.require_disk_space(repo, sum(sizes.get(name, 0) for name in choice.files))
    first = [choice.projector] if choice.projector else choice.shards
    with hub.hub_errors(repo):
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=first))
    hub.require_downloaded(repo, folder, first)
    hub.keep_list(folder, list(sizes))
    return _complete(repo, folder, choice, check_projector)


def _complete(
    repo: str, folder: Path, choice: GgufSelection, check_projector: CheckProjector | None
) -> tuple[Path, Path | None]:
    """Fetches what is missing. The projector comes first, since it is small and may be refused."""
    if choice.projector and check_projector:
        hub.download_missing(repo, folder, [choice.projector])
        check_projector(folder / choice.projector)
    hub.download_missing(repo, folder, choice.shards)
    return choice.within(folder)
