"""One run of `glisk batch`: from its flags to the files, the request and the table's rows."""

import argparse
import json
import logging
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from glisk.backends.selector import resolve_device
from glisk.batch.intervals import Intervals
from glisk.batch.output import BatchOutput, has_content, open_output, own_files
from glisk.batch.resuming import ResumePlanner
from glisk.batch.runner import BatchRequest
from glisk.batch.running import TaskRunner
from glisk.batch.sources import BatchSource, lone_file_label
from glisk.batch.tables import CsvFormat, JsonlFormat, TableFormat
from glisk.batch.task import LABELS, Row
from glisk.batch.writer import RowCounts, RowWriter
from glisk.config.defaults import DEFAULT_MODEL, EMBEDDING_MODEL, STILLS_MODEL, TEXT_EMBEDDING_MODEL
from glisk.config.params import PoolingParams, StructuredOutputsParams
from glisk.config.settings import Settings, resolved
from glisk.errors import InputError, one_line
from glisk.inputs.media import range_keys
from glisk.inputs.messages import MessageParser
from glisk.media.pages import PageRanges
from glisk.media.times import parse_range
from glisk.tasks.extraction.fields import Fields, schema_booleans
from glisk.tasks.extraction.questions import counted
from glisk.tasks.extraction.schema_dates import SchemaDates, date_nodes
from glisk.tasks.output.files import is_stream, real_path, require_not_input
from glisk.tasks.output.job_record import ADVICE, job_path, read_job
from glisk.utils.progress import progress

log = logging.getLogger(__name__)

# The command's own flags that change what a row says. `Settings` knows which of its own do.
DECIDING_FLAGS = """
    prompt system per_page max_tokens temperature fps num_frames fields field date_order
    decimal_mark confidence pages transcribe transcribe_model language embed truncate every start
    end encoding
""".split()
FILE_FLAGS = """
    prompt schema system per_page fields field confidence pages transcribe embed every start end
""".split()
ANSWER_FLAGS = "schema system fields field confidence transcribe".split()
COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref"}
DOCUMENT_SUFFIXES = (
    ".md .markdown .html .htm .txt .doctags .docx .doc .odt .rtf .pdf .xml .tex".split()
)


@dataclass
class BatchSummary:
    rows: int = 0
    kept: int = 0  # From earlier runs.
    kept_errors: int = 0
    new: RowCounts = field(default_factory=RowCounts)

    @property
    def errors(self) -> int:
        return self.kept_errors + self.new.errors

    def __str__(self) -> str:
        kept = f" ({self.kept} were there already)" if self.kept else ""
        notes = {
            "earlier errors": self.kept_errors,
            "read again": self.new.replaced,
            "flagged": self.new.flagged,
        }
        others = "".join(f", {count} {what}" for what, count in notes.items() if count)
        return f"{self.rows} rows{kept}, {self.new.errors} new errors{others}"


def _update(
    output: BatchOutput, source: BatchSource, runner: AbstractContextManager[TaskRunner]
) -> BatchSummary:
    """Makes the rows that are missing or outdated. The runner is started only if there are any."""
    summary = _survey(output, source)
    if summary.kept == summary.rows:
        return summary
    plans = ResumePlanner(output).plans(source)
    bar = progress("Answering", summary.rows, done=summary.kept, logs=True)
    with runner as started, bar as advance:
        writer = RowWriter(output, advance)
        started.run(writer.tasks(plans), writer.write)
    writer.finish()
    return replace(summary, new=writer.counts)


def _require_listed_prompts(output: BatchOutput, source: BatchSource) -> None:
    """Refuses a table that has rows for prompts which its manifest has since lost."""
    unlisted = {row.key.entry for row in output.rows}
    for entry in source if unlisted else ():
        unlisted.discard(output.table.key(entry.labels).entry)
    if unlisted:
        raise InputError(
            f"{output.path} answers prompts that {source.name} no longer has; {ADVICE}"
        )


def _survey(output: BatchOutput, source: BatchSource) -> BatchSummary:
    summary = BatchSummary()
    for plan in ResumePlanner(output).plans(source):
        summary.rows += len(plan.kept) + len(plan.tasks)
        summary.kept += len(plan.kept)
        summary.kept_errors += sum(row.is_error for row in plan.kept)
        if plan.has_outdated_edit:
            log.warning(
                "%s has changed, but its row was edited and stays; delete it for a new one.",
                plan.name,
            )
    return summary


class BatchJob:
    """Checks the flags and the whole input as it is made, so that a mistake costs no work.

    `request` has what the commands share, and gains the schema, the fields and the pooling here.
    """

    def __init__(
        self, arguments: argparse.Namespace, path: Path, settings: Settings, request: BatchRequest
    ) -> None:
        if not arguments.ray_address:  # A cluster chooses by its own nodes.
            settings = replace(settings, device=resolve_device(settings.device, settings.dtype))
        schema = _read_schema(arguments.schema) if arguments.schema else None
        request = _completed(request, arguments, schema)
        self.source = _source(arguments, settings, path)
        _require_other_than_inputs(arguments, path, self.source)
        labels = _labels(self.source, arguments)
        self.request = replace(
            request, has_whole_requests="custom_id" in labels, pages=self.source.pages
        )
        if not arguments.model:
            settings = replace(settings, model=_default_model(arguments, request, self.source))

        self._arguments = arguments
        self._path = path
        self._schema = schema
        self._record = _record(arguments, settings, request, self.source) | {"schema": self._schema}
        self._labels = labels
        self._lists_prompts = "prompt" in labels or "custom_id" in labels
        if not (self._lists_prompts or request.fields):  # Otherwise it asks about a file again.
            settings = settings.for_single_pass()
        self.settings = replace(settings, runner="pooling") if arguments.embed else settings

    def run(self, runner: AbstractContextManager[TaskRunner]) -> BatchSummary:
        """Brings the table up to date. `runner` is entered only if a row has to be made."""
        request = self.request
        table: TableFormat = JsonlFormat()
        if self._path.suffix.lower() == ".csv":
            columns = (
                _columns_of(self._schema)
                if request.generates or not request.fields
                else request.fields.names
            )
            has_flags = bool(request.fields or request.dates)
            table = CsvFormat(self._labels, columns, confidence=request.confidence, flags=has_flags)
        with open_output(self._path, table, self._record, self._arguments.overwrite) as output:
            if self._lists_prompts:
                _require_listed_prompts(output, self.source)
            _warn_of_earlier_rows(output, request)
            return _update(output, replace(self.source, limit=self._arguments.limit), runner)


def checked_output(name: str) -> Path:
    """Returns the path of --output, if a table can be kept there."""
    path = Path(name)
    if os.path.isdir(path):  # noqa: PTH112  Path's may raise.
        raise InputError(f"--output must be a file, and {path} is a folder")
    if is_stream(path):
        raise InputError(f"--output must be a file, from which a batch can resume, not {path}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".tsv"):
        raise InputError(f"--output is CSV (.csv) or JSON lines (.jsonl), not {path.suffix}")
    if path.suffix.lower() in DOCUMENT_SUFFIXES:
        log.warning("%s will hold JSON lines. For a document, use `glisk convert`.", path)
    return path


def restore_choices(arguments: argparse.Namespace, path: Path) -> None:
    """Gives a resumed job the models that it began with, where no flag names others. A lone input
    file keeps the label that its rows have, however its path is spelled this time.
    """
    is_resumed = has_content(path) and not arguments.overwrite
    saved = (read_job(path) if is_resumed else None) or {}
    arguments.model = arguments.model or saved.get("model")
    arguments.label = saved.get("label", lone_file_label(arguments.input))
    if arguments.transcribe:
        arguments.transcribe_model = arguments.transcribe_model or saved.get("transcribe_model")


def _read_schema(name: str) -> Row:
    """Reads a schema. One that simply lists properties is closed to others, unless it says not."""
    try:
        schema = json.loads(Path(name).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the schema {name}: {one_line(error)}") from error
    if not isinstance(schema, dict):
        raise InputError(f"the schema {name} is not a JSON object")
    if isinstance(schema.get("properties"), dict) and not schema.keys() & COMBINING_KEYWORDS:
        return {"type": "object", "additionalProperties": False} | schema
    return schema


def _columns_of(schema: Row | None) -> list[str]:
    """Returns the properties, or none if an answer could have something outside them."""
    if not schema or schema.get("type") != "object":
        return []
    if schema.get("additionalProperties") is not False or "patternProperties" in schema:
        return []
    return list(schema.get("properties", ()))


def _completed(
    request: BatchRequest, arguments: argparse.Namespace, schema: Row | None
) -> BatchRequest:
    """Returns a request with the pooling, the fields or the schema that the flags ask for."""
    request = replace(request, pooling=_pooling(arguments))
    order = arguments.date_order
    if arguments.fields is not None or arguments.field:
        if schema is not None:
            raise InputError("give --fields or --schema, not both")
        fields = Fields.parse(
            arguments.fields, arguments.field or (), order, arguments.decimal_mark
        )
        return replace(request, fields=fields)
    if arguments.decimal_mark:
        raise InputError("--decimal-mark goes with --fields")
    dates = SchemaDates(schema, order) if schema and any(date_nodes(schema)) else None
    if order and not dates:
        raise InputError("--date-order can only go with --fields, or a --schema that has a date")
    if schema is None:
        return request
    enforced = StructuredOutputsParams(json=dates.schema if dates else schema)
    params = replace(request.params, structured_outputs=enforced)
    booleans = schema_booleans(schema) if schema.get("type") == "object" else None
    return replace(request, params=params, fields=booleans, dates=dates)


def _default_model(
    arguments: argparse.Namespace, request: BatchRequest, source: BatchSource
) -> str:
    if arguments.embed:
        return TEXT_EMBEDDING_MODEL if source.has_only_texts else EMBEDDING_MODEL
    if request.fields and any(map(counted, request.fields.each)):  # It counts frame by frame.
        return STILLS_MODEL
    return DEFAULT_MODEL if arguments.every or source.may_have_clips else STILLS_MODEL


def _source(arguments: argparse.Namespace, settings: Settings, path: Path) -> BatchSource:
    parse_range(arguments.start, arguments.end)  # Only to check them.
    folder = settings.local_media_folder()
    return BatchSource(
        arguments.input,
        MessageParser(folder, trusted=True, max_frames=settings.limits.frames),
        label=arguments.label,
        per_page=arguments.per_page,
        skipped=set(map(real_path, own_files(path))),
        encoding=arguments.encoding,
        pages=PageRanges.parse(arguments.pages) if arguments.pages else None,
        keys=range_keys(arguments.start, arguments.end),
        intervals=Intervals(arguments.every, settings.limits) if arguments.every else None,
    )


def _require_other_than_inputs(
    arguments: argparse.Namespace, path: Path, source: BatchSource
) -> None:
    """Refuses an output that is an input. A table among them is one, unless a batch made it."""
    if has_content(path) and not job_path(path).exists():
        source = replace(source, skipped=())
    named = [arguments.input, arguments.schema, arguments.chat_template]
    inputs = chain(map(Path, filter(None, named)), source.paths())
    require_not_input([path, job_path(path)], inputs)


def _labels(source: BatchSource, arguments: argparse.Namespace) -> list[str]:
    """Returns the names of the rows' labels. It reads all the input, to find faults early."""
    labels: set[str] = set()
    for entry in source:
        labels |= entry.labels.keys()
        if "custom_id" in entry.labels:
            for flag in FILE_FLAGS:
                if getattr(arguments, flag):
                    name = flag.replace("_", "-")
                    raise InputError(f"an OpenAI batch file has whole requests; leave out --{name}")
        elif not (
            arguments.prompt
            or arguments.fields
            or arguments.field
            or arguments.embed
            or "prompt" in entry.labels
        ):
            raise InputError(f"there is no prompt for {entry.name}; give --prompt")
    if not labels:
        raise InputError(f"{source.name} has no files")
    labels |= {"page"} if source.per_page else set()
    labels |= {"start", "end"} if source.intervals else set()
    return [name for name in LABELS if name in labels]


def _record(
    arguments: argparse.Namespace, settings: Settings, request: BatchRequest, source: BatchSource
) -> Row:
    """Returns what decides the answers, which a resumed batch has to repeat."""
    return {
        "input": resolved(source.name),
        "label": source.label,
        "folder": str(Path.cwd()) if source.is_relative_pattern else None,
        **settings.result_key(),
        "device": settings.device,
        "chat_template": settings.chat_template,
        "chat_template_text": settings.chat_template_text(),
        **{name: getattr(arguments, name) for name in DECIDING_FLAGS},
        "transcribe_model": request.captioner_options and request.captioner_options.model,
    }


def _warn_of_earlier_rows(output: BatchOutput, request: BatchRequest) -> None:
    """Warns of rows from a release that forced dates' formats, and had another confidence."""
    flaws = ["dates may be wrong"] * bool(request.dates)
    flaws += ["confidence has another scale"] * bool(request.fields and request.confidence)
    if flaws and any(not output.provenance.by_key.get(row.key.digest) for row in output.rows):
        log.warning(
            "%s has rows from an earlier Glisk, whose %s. They stay; delete them, "
            "or give --overwrite, to read them again.",
            output.path,
            " and whose ".join(flaws),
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
