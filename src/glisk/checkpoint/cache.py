"""The models in huggingface_hub's cache, which other programs share."""

from pathlib import Path

from glisk.checkpoint.hub import cached_folder, has_weights
from glisk.errors import ModelError

PREFIX = "models--"


def cached_models() -> dict[str, Path]:
    """Returns the snapshots that have weights, by their models' names."""
    from huggingface_hub import constants

    found = {}
    for repository in sorted(Path(constants.HF_HUB_CACHE).glob(f"{PREFIX}*")):
        name = repository.name.removeprefix(PREFIX).replace("--", "/")
        if (folder := cached_folder(name, None)) and _has_any_weights(folder):
            found[name] = folder
    return found


def _has_any_weights(folder: Path) -> bool:
    try:
        return has_weights(folder) or any(folder.rglob("*.gguf"))
    except ModelError:
        return False
