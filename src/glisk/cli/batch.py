"""glisk batch"""

import argparse
import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from glisk.backends.choice import resolve_device
from glisk.batch.output import ADVICE, Output, job_path, open_output
from glisk.batch.progress import progress
from glisk.batch.runner import Question, Runner
from glisk.batch.schema import columns_of, read_schema
from glisk.batch.sources import Source
from glisk.batch.tables import Csv, JsonLines
from glisk.batch.task import LABELS, Row, Task
from glisk.cli import answering
from glisk.cli.arguments import settings_of
from glisk.config.params import StructuredOutputsParams
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.inputs.conversation import PromptOptions
from glisk.inputs.messages import Reader
from glisk.inputs.rendering import template_source
from glisk.runtime.runtime import Runtime

# Answers tasks, of which there are this many, and passes their rows on in order.
AnswerTasks: TypeAlias = Callable[[Iterable[Task], int, Callable[[Row], None]], None]

# The flags that change what a row says, besides those that `_job` names. The last two set the
# context's length, which cuts answers short and decides how a clip is sampled.
DECIDING_FLAGS = (
    "prompt system per_page max_tokens temperature seed fps num_frames revision chat_template "
    "max_image_tokens mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method "
    "max_model_len kv_cache_memory_bytes"
).split()
LEAN_ENCODER_CACHE_BYTES = 4 << 20


def run(arguments: argparse.Namespace) -> None:
    settings = settings_of(arguments)
    if not arguments.ray_address:  # A cluster chooses by its own nodes.
        settings = replace(settings, device=resolve_device(settings.device, settings.dtype))
    path = _output_path(arguments)
    schema = read_schema(arguments.schema) if arguments.schema else None
    source = Source(
        arguments.input,
        Reader(settings.local_media_folder(), trusted=True),
        per_page=arguments.per_page,
        skipped={path.resolve(), job_path(path).resolve()},
        encoding=arguments.encoding,
    )
    total, labels = _survey(source, arguments)
    has_own_prompts = "prompt" in labels or "custom_id" in labels
    table = Csv(labels, columns_of(schema)) if path.suffix.lower() == ".csv" else JsonLines()
    with open_output(path, table, _job(arguments, settings, schema), arguments.overwrite) as output:
        unclaimed = output.done()
        done = sum(unclaimed.claim(task.labels) for task in source)
        if len(unclaimed) and has_own_prompts:
            raise InputError(f"{path} answers prompts that {source.name} no longer has; {ADVICE}")
        errors = 0
        if done < total:
            if not has_own_prompts:
                settings = _with_lean_caches(arguments, settings)
            with _engine(arguments, settings, _question(arguments, schema), source) as answer:
                errors = _add_missing_rows(answer, source, output, done, total)
    resumed = f" ({done} were there already)" if done else ""
    print(f"{path}: {total} rows{resumed}, {errors} new errors", file=sys.stderr)


def _output_path(arguments: argparse.Namespace) -> Path:
    path = Path(arguments.output)
    if path.resolve() == Path(arguments.input).resolve():
        raise InputError("--output is the input")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".tsv"):
        raise InputError(f"--output is CSV (.csv) or JSON lines (.jsonl), not {path.suffix}")
    return path


def _survey(source: Source, arguments: argparse.Namespace) -> tuple[int, list[str]]:
    """Returns the number of rows and their labels. It reads the whole input, so a fault in that
    shows before any work is done.
    """
    total = 0
    labels = {"page"} if source.per_page else set()
    for task in source:
        total += 1
        labels |= task.labels.keys()
        if "custom_id" in task.labels:
            for flag in ("prompt", "schema", "system", "per_page"):
                if getattr(arguments, flag):
                    raise InputError(f"an OpenAI batch file has whole requests; leave out --{flag}")
        elif not (arguments.prompt or "prompt" in task.labels):
            raise InputError(f"there is no prompt for {task.labels['file']}; give --prompt")
    if not total:
        raise InputError(f"{source.name} has no files")
    return total, [name for name in LABELS if name in labels]


def _job(arguments: argparse.Namespace, settings: Settings, schema: Row | None) -> Row:
    """Returns all that decides the answers, which a resumed batch has to repeat."""

    def absolute(name: str) -> str:
        return str(Path(name).resolve()) if Path(name).exists() else name

    job = {
        "input": absolute(arguments.input),
        "model": absolute(settings.model),
        "device": settings.device,
        "dtype": settings.dtype,
        "mmproj": settings.mmproj and absolute(str(settings.mmproj)),
        "schema": schema,
        "chat_template_text": template_source(settings.chat_template),
    }
    return job | {name: getattr(arguments, name) for name in DECIDING_FLAGS}


def _with_lean_caches(arguments: argparse.Namespace, settings: Settings) -> Settings:
    """Shrinks the caches, since each file is seen once. EVS does encode a clip twice."""
    if arguments.enable_prefix_caching is None:
        settings = replace(settings, enable_prefix_caching=False)
    if arguments.encoder_cache_bytes is None and not settings.video_pruning_rate:
        settings = replace(settings, encoder_cache_bytes=LEAN_ENCODER_CACHE_BYTES)
    return settings


def _question(arguments: argparse.Namespace, schema: Row | None) -> Question:
    params = answering.sampling_params(arguments)
    if schema is not None:
        params = replace(params, structured_outputs=StructuredOutputsParams(json=schema))
    options = PromptOptions(media_io_kwargs=answering.media_io_kwargs(arguments))
    return Question(arguments.prompt, arguments.system, params, options)


@contextlib.contextmanager
def _engine(
    arguments: argparse.Namespace, settings: Settings, question: Question, source: Source
) -> Iterator[AnswerTasks]:
    """Starts an engine in this process, or else Ray."""
    if arguments.replicas is None and not arguments.ray_address:
        with contextlib.closing(Runtime(settings)) as runtime:
            runtime.check(question.params, question.options)  # Or every row would be that error.
            runner = Runner(runtime, question)
            yield lambda tasks, _, write: asyncio.run(runner.run(tasks, write))
        return
    from glisk.cluster.start import running

    replicas = 1 if arguments.replicas is None else arguments.replicas
    with running(settings, arguments.ray_address, replicas) as placement:
        from glisk.cluster.batching import answer_on_replicas  # Ray may be imported only now.

        yield functools.partial(answer_on_replicas, placement, replicas, question, source.root)


def _add_missing_rows(
    answer: AnswerTasks, source: Source, output: Output, done: int, total: int
) -> int:
    """Returns how many of the new rows are errors."""
    existing = output.done()
    tasks = (task for task in source if not existing.claim(task.labels))
    errors = 0
    with progress(done, total) as advance:

        def write(row: Row) -> None:
            nonlocal errors
            output.write(row)
            if row.get("error"):
                errors += 1
            advance()

        answer(tasks, total - done, write)
    return errors
