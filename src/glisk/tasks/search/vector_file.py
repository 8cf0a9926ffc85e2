"""Searches the rows that `glisk batch --embed` wrote, with the model that made them."""

import contextlib
import heapq
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from glisk.config.params import PoolingParams
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.inputs.media import Media
from glisk.runtime.runtime import Runtime
from glisk.tasks.output.job_record import job_path, read_job
from glisk.tasks.pooling.pooler import Pooler
from glisk.tasks.search.embedders import as_caption
from glisk.tasks.search.results import SearchResult
from glisk.utils.types import Floats, Json

MODEL_SETTINGS = ("model", "revision", "mmproj")


def search_vectors(
    path: Path, query: str | Media, top: int, settings: Settings
) -> list[SearchResult]:
    """Returns the rows that are nearest by cosine."""
    if not (job := read_job(path)) or not job.get("embed"):
        raise InputError(
            f"{path} is not from `glisk batch --embed`, or {job_path(path)} is missing"
        )
    model: Json = {key: job.get(key) for key in MODEL_SETTINGS}
    settings = replace(settings, runner="pooling", **model)
    captions = (as_caption(query),) if isinstance(query, str) else ()
    with contextlib.closing(Runtime(settings, only_texts=captions)) as runtime:
        if isinstance(query, str) and runtime.config.is_dual_encoder:
            query = as_caption(query)
        (vector,) = Pooler(runtime, PoolingParams(truncate_prompt_tokens=-1)).unit_vectors([query])
    source = Path(job["input"])
    folder = source if source.is_dir() else Path(job.get("folder") or source.parent)
    return heapq.nlargest(top, _results(path, vector, folder), key=lambda result: result.score)


def _results(path: Path, query: Floats, folder: Path) -> Iterator[SearchResult]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row: Json = json.loads(line) if line.strip() else {}
                if "embedding" not in row:
                    continue
                vector = np.array(row["embedding"], np.float32)
                score = round(float(vector @ query / np.linalg.norm(vector)), 4)
                place = {key: row.get(key) for key in ("page", "start", "end")}
                yield SearchResult(row["file"], score, **place, path=folder / row["file"])
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"{path}, line {number}: it is no row of this model's vectors"
                ) from error
