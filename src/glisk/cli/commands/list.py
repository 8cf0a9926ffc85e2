"""`glisk list`, which shows the downloaded models that Glisk runs."""

import argparse
import asyncio

from huggingface_hub import scan_cache_dir
from rich.filesize import decimal

from glisk.backends.cpu.packed import packed_from
from glisk.checkpoint.cache import cached_models
from glisk.checkpoint.hub import repository_folder
from glisk.config.settings import Settings
from glisk.loading.description import Description
from glisk.server.hosting.process import descriptions


def run(arguments: argparse.Namespace) -> None:
    usable = asyncio.run(_usable(list(cached_models())))
    if not usable:
        print("No model has been downloaded. `glisk pull MODEL` gets one.")
        return
    sizes = {each.repo_path: each.size_on_disk for each in scan_cache_dir().repos}
    rows = [("MODEL", "FOR", "FILES", "PACKED")]
    for name, description in usable.items():
        folder = repository_folder(name).resolve()
        packed = sum(path.stat().st_size for path in packed_from(folder))
        jobs = ", ".join(job.value for job in description.jobs)
        rows.append(
            (
                name,
                jobs,
                decimal(sizes.get(folder, description.file_bytes)),
                decimal(packed) if packed else "-",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


async def _usable(names: list[str]) -> dict[str, Description]:
    models = [Settings(model=name, device="cpu") for name in names]
    found = [each async for each in descriptions(models, may_download=False)] if names else []
    return {
        name: each for name, each in zip(names, found, strict=True) if isinstance(each, Description)
    }
