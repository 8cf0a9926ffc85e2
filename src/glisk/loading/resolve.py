"""Finds a model's files. Weights are downloaded only if the model is supported and will fit."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from glisk.checkpoint import hub
from glisk.checkpoint.folder import Checkpoint
from glisk.config.settings import Settings
from glisk.errors import ModelError
from glisk.models.families import GGUF_SUPPORT, family_of
from glisk.utils.types import Footprint

REPO = re.compile(r"[\w.-]+/[\w.-]+")


def find_checkpoint(
    settings: Settings,
    require_usable: Callable[[Checkpoint], object],
    require_room: Callable[[Footprint], object],
    *,
    weights: bool,
) -> Checkpoint:
    """Returns a model's files, and downloads them if need be.

    The two checks are made only before a download. Without `weights`, a hub folder's are left out.
    """

    def check(folder: Path) -> None:
        checkpoint = Checkpoint(folder)
        checkpoint.override(settings.hf_overrides or {})
        family = family_of(checkpoint)
        if weights and not hub.has_weights(folder):
            require_usable(checkpoint)
            if footprint := hub.footprint(settings.model, folder, family.unused_prefixes):
                require_room(footprint)

    path = Path(settings.model).expanduser()
    repo, _, tag = settings.model.partition(":")
    is_repo = REPO.fullmatch(repo) is not None and not path.exists()
    if is_repo and tag:
        return _gguf_checkpoint(settings, *_find_gguf(settings, repo, tag, require_room))
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        return _gguf_checkpoint(settings, path, None)
    try:
        folder = hub.locate(settings.model, settings.revision, check, weights=weights)
    except hub.NoSafetensorsError:
        return _gguf_checkpoint(settings, *_find_gguf(settings, repo, "", require_room))
    if settings.mmproj:
        raise ModelError(f"mmproj goes with a GGUF model, and {settings.model} is not one")
    return Checkpoint(folder)


def _find_gguf(
    settings: Settings, repo: str, tag: str, require_room: Callable[[Footprint], object]
) -> tuple[Path, Path | None]:
    from glisk.checkpoint.gguf.hub import cached, download
    from glisk.checkpoint.gguf.projector import require_supported
    from glisk.checkpoint.gguf.text import require_architecture

    def check(architecture: str | None, footprint: Footprint | None) -> None:
        if architecture in (None, "clip"):  # The hub may have looked at the projector.
            return
        require_architecture(repo, str(architecture), GGUF_SUPPORT.architectures)
        if footprint:
            require_room(footprint)

    check_projector = None
    if not (settings.language_model_only or settings.mmproj):
        check_projector = partial(require_supported, types=GGUF_SUPPORT.projectors)
    found = cached(repo, tag, settings.revision, check_projector)
    return found or download(repo, tag, settings.revision, check, check_projector)


def _gguf_checkpoint(settings: Settings, path: Path, projector: Path | None) -> Checkpoint:
    from glisk.checkpoint.gguf.checkpoint import GgufCheckpoint

    if settings.mmproj:
        projector = Path(settings.mmproj).expanduser()
    return GgufCheckpoint(path, projector, GGUF_SUPPORT)
