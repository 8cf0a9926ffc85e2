"""glisk batch"""

import argparse
import asyncio
import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from glisk.backends.selector import resolve_device
from glisk.batch.intervals import Intervals
from glisk.batch.job import job_path, read_job
from glisk.batch.output import BatchOutput, has_content, open_output, own_files
from glisk.batch.runner import BatchRequest, BatchRunner
from glisk.batch.schema import columns_of, read_schema
from glisk.batch.sources import BatchSource
from glisk.batch.tables import CsvFormat, JsonlFormat, TableFormat
from glisk.batch.task import LABELS, Row
from glisk.batch.update import AnswerTasks, require_listed_prompts, update
from glisk.cli import common
from glisk.cli.arguments import settings_of
from glisk.config.defaults import EMBEDDING_MODEL
from glisk.config.params import PoolingParams, StructuredOutputsParams
from glisk.config.settings import Settings, resolved
from glisk.errors import InputError
from glisk.inputs.conversation import PromptOptions
from glisk.inputs.messages import MessageParser
from glisk.media.pages import PageRanges
from glisk.tasks.extraction.fields import Fields
from glisk.tasks.extraction.schema_dates import SchemaDates, date_nodes
from glisk.tasks.output.files import is_stream, real_path, require_not_input

log = logging.getLogger(__name__)

# The command's own flags that change what a row says. `Settings` knows which of its own do.
DECIDING_FLAGS = """
    prompt system per_page max_tokens temperature fps num_frames fields date_order decimal_mark
    confidence pages transcribe transcribe_model language embed truncate every start end encoding
""".split()
FILE_FLAGS = """
    prompt schema system per_page fields confidence pages transcribe embed every start end
""".split()
ANSWER_FLAGS = "schema system fields confidence transcribe".split()
DOCUMENT_SUFFIXES = (
    ".md .markdown .html .htm .txt .doctags .docx .doc .odt .rtf .pdf .xml .tex".split()
)
SOME_FAILED = 3


def run(arguments: argparse.Namespace) -> int:
    path = _output_path(arguments)
    _keep_models(arguments, path)
    settings = settings_of(arguments, **{"model": EMBEDDING_MODEL} if arguments.embed else {})
    if not arguments.ray_address:  # A cluster chooses by its own nodes.
        settings = replace(settings, device=resolve_device(settings.device, settings.dtype))
    schema = read_schema(arguments.schema) if arguments.schema else None
    fields = _fields(arguments, schema)
    if isinstance(fields, Fields):
        schema = fields.schema
    question = _question(arguments, schema, fields)
    source = _source(arguments, settings, path)
    _require_other_than_inputs(arguments, path, source)
    labels = _labels(source, arguments)
    question = replace(question, is_in_tasks="custom_id" in labels)
    table: TableFormat = JsonlFormat()
    if path.suffix.lower() == ".csv":
        table = CsvFormat(
            labels, columns_of(schema), confidence=question.confidence, flags=bool(fields)
        )
    job = _job(arguments, settings, question, source) | {"schema": schema}
    with open_output(path, table, job, arguments.overwrite) as output:
        if "prompt" in labels or "custom_id" in labels:  # These may ask about one file again.
            require_listed_prompts(output, source)
        else:
            settings = settings.for_single_pass()
        if isinstance(fields, SchemaDates):
            _warn_of_forced_dates(output)
        engine = _engine(arguments, settings, question, source)
        summary = update(output, replace(source, limit=arguments.limit), engine)
    print(f"{path}: {summary}", file=sys.stderr)
    return 1 if summary.errors == summary.rows else SOME_FAILED if summary.errors else 0


def _output_path(arguments: argparse.Namespace) -> Path:
    path = Path(arguments.output)
    if is_stream(path):
        raise InputError(f"--output must be a file, from which a batch can resume, not {path}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".tsv"):
        raise InputError(f"--output is CSV (.csv) or JSON lines (.jsonl), not {path.suffix}")
    if path.suffix.lower() in DOCUMENT_SUFFIXES:
        log.warning("%s will hold JSON lines. For a document, use `glisk convert`.", path)
    return path


def _keep_models(arguments: argparse.Namespace, path: Path) -> None:
    """Gives a resumed job the models that it began with, where no flag names others."""
    if arguments.overwrite or not has_content(path):
        return
    job = read_job(path) or {}
    arguments.model = arguments.model or job.get("model")
    if arguments.transcribe:
        arguments.transcribe_model = arguments.transcribe_model or job.get("transcribe_model")


def _fields(arguments: argparse.Namespace, schema: Row | None) -> Fields | SchemaDates | None:
    if arguments.fields is not None:
        if schema is not None:
            raise InputError("give --fields or --schema, not both")
        fields = Fields.parse(arguments.fields, arguments.date_order, arguments.decimal_mark)
        return replace(fields, is_video=bool(arguments.every))
    if arguments.decimal_mark:
        raise InputError("--decimal-mark goes with --fields")
    if schema and any(date_nodes(schema)):
        return SchemaDates(schema, arguments.date_order)
    if arguments.date_order:
        raise InputError("--date-order can only go with --fields, or a --schema that has a date")
    return None


def _source(arguments: argparse.Namespace, settings: Settings, path: Path) -> BatchSource:
    return BatchSource(
        arguments.input,
        MessageParser(
            settings.local_media_folder(), trusted=True, max_frames=settings.limits.frames
        ),
        per_page=arguments.per_page,
        skipped=set(map(real_path, own_files(path))),
        encoding=arguments.encoding,
        pages=PageRanges.parse(arguments.pages) if arguments.pages else None,
        keys=common.part_keys(arguments),
        stretches=Intervals(arguments.every, settings.limits) if arguments.every else None,
    )


def _require_other_than_inputs(
    arguments: argparse.Namespace, path: Path, source: BatchSource
) -> None:
    """Refuses an output that is an input. One among the files is, unless a batch made it."""
    if has_content(path) and not job_path(path).exists():
        source = replace(source, skipped=())
    named = [arguments.input, arguments.schema, arguments.chat_template]
    inputs = chain(map(Path, filter(None, named)), source.paths())
    require_not_input([path, job_path(path)], inputs)


def _labels(source: BatchSource, arguments: argparse.Namespace) -> list[str]:
    """Returns the labels that the rows have. It reads the whole input, so a fault in that shows
    before any work is done.
    """
    labels: set[str] = set()
    for entry in source:
        labels |= entry.labels.keys()
        if "custom_id" in entry.labels:
            for flag in FILE_FLAGS:
                if getattr(arguments, flag):
                    name = flag.replace("_", "-")
                    raise InputError(f"an OpenAI batch file has whole requests; leave out --{name}")
        elif not (
            arguments.prompt or arguments.fields or arguments.embed or "prompt" in entry.labels
        ):
            raise InputError(f"there is no prompt for {entry.name}; give --prompt")
    if not labels:
        raise InputError(f"{source.name} has no files")
    labels |= {"page"} if source.per_page else set()
    labels |= {"start", "end"} if source.stretches else set()
    return [name for name in LABELS if name in labels]


def _job(
    arguments: argparse.Namespace, settings: Settings, question: BatchRequest, source: BatchSource
) -> Row:
    """Returns what decides the answers, which a resumed batch has to repeat."""
    return {
        "input": resolved(source.name),
        "folder": str(Path.cwd()) if source.is_relative_pattern else None,
        **settings.result_key(),
        "device": settings.device,
        "chat_template": settings.chat_template,
        "chat_template_text": settings.chat_template_text(),
        **{name: getattr(arguments, name) for name in DECIDING_FLAGS},
        "transcribe_model": question.captioner_options and question.captioner_options.model,
    }


def _warn_of_forced_dates(output: BatchOutput) -> None:
    """Tells of rows from a release that forced the schema's date format on the model."""
    if any(not output.provenance.of_key(row.key.digest) for row in output.rows):
        log.warning(
            "%s has rows from an earlier Glisk, whose dates may be wrong. They stay; delete them, "
            "or give --overwrite, to read them again.",
            output.path,
        )


def _question(
    arguments: argparse.Namespace, schema: Row | None, fields: Fields | SchemaDates | None
) -> BatchRequest:
    params = common.sampling_params(arguments)
    if (followed := fields.schema if fields else schema) is not None:
        params = replace(params, structured_outputs=StructuredOutputsParams(json=followed))
    options = PromptOptions(media_io_kwargs=common.media_io_kwargs(arguments))
    return BatchRequest(
        arguments.prompt,
        arguments.system,
        params,
        options,
        fields,
        bool(arguments.confidence),
        common.captioner_options(arguments),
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
    arguments: argparse.Namespace, settings: Settings, question: BatchRequest, source: BatchSource
) -> Iterator[AnswerTasks]:
    """Starts an engine in this process, or else Ray."""
    if arguments.embed:
        settings = replace(settings, runner="pooling")
    if arguments.replicas is None and not arguments.ray_address:
        with contextlib.closing(BatchRunner(settings, question)) as runner:
            yield lambda tasks, _, write: asyncio.run(runner.run(tasks, write))
        return
    from glisk.cluster.start import ray_session

    replicas = 1 if arguments.replicas is None else arguments.replicas
    with ray_session(settings, arguments.ray_address, replicas) as placement:
        from glisk.cluster.batching import answer_on_replicas  # Ray may be imported only now.

        yield functools.partial(answer_on_replicas, placement, replicas, question, source.root)
