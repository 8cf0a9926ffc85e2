"""glisk batch"""

import argparse
import asyncio
import contextlib
import functools
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from glisk.backends.choice import resolve_device
from glisk.batch.output import ADVICE, LATER_FLAGS, Output, job_path, open_output
from glisk.batch.runner import Question, Runner
from glisk.batch.schema import columns_of, read_schema
from glisk.batch.sources import Source
from glisk.batch.stretches import Stretches
from glisk.batch.tables import Csv, JsonLines, Table
from glisk.batch.task import LABELS, Row, Task
from glisk.cli import answering
from glisk.cli.arguments import settings_of
from glisk.config.params import PoolingParams, StructuredOutputsParams
from glisk.config.settings import EMBEDDING_MODEL, Settings
from glisk.errors import InputError
from glisk.extraction.fields import Fields
from glisk.inputs.conversation import PromptOptions
from glisk.inputs.messages import Reader
from glisk.inputs.rendering import template_source
from glisk.media.pages import PageRanges
from glisk.progress import progress

log = logging.getLogger(__name__)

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
FILE_FLAGS = """
    prompt schema system per_page fields confidence pages transcribe embed every start end
""".split()
ANSWER_FLAGS = "schema system fields confidence transcribe".split()
DOCUMENT_SUFFIXES = (
    ".md .markdown .html .htm .txt .doctags .docx .doc .odt .rtf .pdf .xml .tex".split()
)


def run(arguments: argparse.Namespace) -> None:
    settings = settings_of(arguments, **{"model": EMBEDDING_MODEL} if arguments.embed else {})
    if not arguments.ray_address:  # A cluster chooses by its own nodes.
        settings = replace(settings, device=resolve_device(settings.device, settings.dtype))
    if arguments.embed:
        settings = replace(settings, runner="pooling")
    path = _output_path(arguments)
    fields = _fields(arguments)
    schema = read_schema(arguments.schema) if arguments.schema else None
    if fields:
        schema = fields.schema
    question = _question(arguments, schema, fields)
    everything = Source(
        arguments.input,
        Reader(settings.local_media_folder(), trusted=True, most_frames=settings.limits.frames),
        per_page=arguments.per_page,
        skipped={path.resolve(), job_path(path).resolve()},
        encoding=arguments.encoding,
        pages=PageRanges.parse(arguments.pages) if arguments.pages else None,
        keys=answering.part_keys(arguments),
        stretches=Stretches(arguments.every, settings.limits) if arguments.every else None,
    )
    total, labels = _survey(everything, arguments)
    source = replace(everything, limit=arguments.limit)
    if arguments.limit:
        total = sum(1 for _ in source)
    has_own_prompts = "prompt" in labels or "custom_id" in labels
    table: Table = JsonLines()
    if path.suffix.lower() == ".csv":
        table = Csv(labels, columns_of(schema), confidence=question.confidence, flags=bool(fields))
    with open_output(path, table, _job(arguments, settings, schema), arguments.overwrite) as output:
        if has_own_prompts and _count_done(output, everything) < len(output.done()):
            raise InputError(f"{path} answers prompts that {source.name} no longer has; {ADVICE}")
        done = _count_done(output, source)
        counts: Counter[str] = Counter()
        if done < total:
            if not has_own_prompts:
                settings = _with_lean_caches(arguments, settings)
            with _engine(arguments, settings, question, source) as answer:
                counts = _add_missing_rows(answer, source, output, done, total)
    resumed = f" ({done} were there already)" if done else ""
    flagged = f", {counts['flags']} flagged" if counts["flags"] else ""
    print(f"{path}: {total} rows{resumed}, {counts['error']} new errors{flagged}", file=sys.stderr)


def _fields(arguments: argparse.Namespace) -> Fields | None:
    if arguments.fields is None:
        if arguments.date_order or arguments.decimal_mark:
            raise InputError("--date-order and --decimal-mark go with --fields")
        return None
    if arguments.schema:
        raise InputError("give --fields or --schema, not both")
    fields = Fields.parse(arguments.fields, arguments.date_order, arguments.decimal_mark)
    return replace(fields, is_footage=bool(arguments.every))


def _count_done(output: Output, source: Source) -> int:
    rows = output.done()
    return sum(rows.claim(task.labels) for task in source)


def _output_path(arguments: argparse.Namespace) -> Path:
    path = Path(arguments.output)
    if path.resolve() == Path(arguments.input).resolve():
        raise InputError("--output is the input")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".tsv"):
        raise InputError(f"--output is CSV (.csv) or JSON lines (.jsonl), not {path.suffix}")
    if path.suffix.lower() in DOCUMENT_SUFFIXES:
        log.warning("%s will hold JSON lines. For a document, use `glisk convert`.", path)
    return path


def _survey(source: Source, arguments: argparse.Namespace) -> tuple[int, list[str]]:
    """Returns the number of rows and their labels. It reads the whole input, so a fault in that
    shows before any work is done.
    """
    total = 0
    labels = {"page"} if source.per_page else set()
    labels |= {"start", "end"} if source.stretches else set()
    for task in source:
        total += 1
        labels |= task.labels.keys()
        if "custom_id" in task.labels:
            for flag in FILE_FLAGS:
                if getattr(arguments, flag):
                    name = flag.replace("_", "-")
                    raise InputError(f"an OpenAI batch file has whole requests; leave out --{name}")
        elif not (
            arguments.prompt or arguments.fields or arguments.embed or "prompt" in task.labels
        ):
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
    return job | {name: getattr(arguments, name) for name in (*DECIDING_FLAGS, *LATER_FLAGS)}


def _with_lean_caches(arguments: argparse.Namespace, settings: Settings) -> Settings:
    """Shrinks the caches, since each file is seen once. EVS does encode a clip twice."""
    if arguments.enable_prefix_caching is None:
        settings = replace(settings, enable_prefix_caching=False)
    if arguments.encoder_cache_bytes is None and not settings.video_pruning_rate:
        settings = replace(settings, encoder_cache_bytes=LEAN_ENCODER_CACHE_BYTES)
    return settings


def _question(arguments: argparse.Namespace, schema: Row | None, fields: Fields | None) -> Question:
    params = answering.sampling_params(arguments)
    if schema is not None:
        params = replace(params, structured_outputs=StructuredOutputsParams(json=schema))
    options = PromptOptions(media_io_kwargs=answering.media_io_kwargs(arguments))
    return Question(
        arguments.prompt,
        arguments.system,
        params,
        options,
        fields,
        bool(arguments.confidence),
        answering.narration(arguments),
        _pooling(arguments),
        arguments.encoding,
    )


def _pooling(arguments: argparse.Namespace) -> PoolingParams | None:
    if not arguments.embed:
        if arguments.truncate:
            raise InputError("--truncate goes with --embed")
        return None
    if flag := next((flag for flag in ANSWER_FLAGS if getattr(arguments, flag)), None):
        raise InputError(f"--{flag} does not go with --embed")
    if Path(arguments.output).suffix.lower() == ".csv":
        raise InputError("--embed writes JSON lines; give an --output like vectors.jsonl")
    return PoolingParams(truncate_prompt_tokens=-1 if arguments.truncate else None)


@contextlib.contextmanager
def _engine(
    arguments: argparse.Namespace, settings: Settings, question: Question, source: Source
) -> Iterator[AnswerTasks]:
    """Starts an engine in this process, or else Ray."""
    if arguments.replicas is None and not arguments.ray_address:
        with contextlib.closing(Runner(settings, question)) as runner:
            yield lambda tasks, _, write: asyncio.run(runner.run(tasks, write))
        return
    from glisk.cluster.start import running

    replicas = 1 if arguments.replicas is None else arguments.replicas
    with running(settings, arguments.ray_address, replicas) as placement:
        from glisk.cluster.batching import answer_on_replicas  # Ray may be imported only now.

        yield functools.partial(answer_on_replicas, placement, replicas, question, source.root)


def _add_missing_rows(
    answer: AnswerTasks, source: Source, output: Output, done: int, total: int
) -> Counter[str]:
    """Returns how many of the new rows have an "error", and how many have "flags"."""
    existing = output.done()
    tasks = (task for task in source if not existing.claim(task.labels))
    counts: Counter[str] = Counter()
    with progress("Answering", total, done=done, logs=True) as advance:

        def write(row: Row) -> None:
            output.write(row)
            counts.update(note for note in ("error", "flags") if row.get(note))
            advance()

        answer(tasks, total - done, write)
    return counts
