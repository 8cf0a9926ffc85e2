"""glisk batch"""

import argparse
import asyncio
import contextlib
import json
import sys
from dataclasses import replace
from pathlib import Path

from glisk.batch.output import ADVICE, Output, job_path, open_output
from glisk.batch.progress import progress
from glisk.batch.runner import Question, Runner
from glisk.batch.sources import Source
from glisk.batch.tables import Csv, JsonLines
from glisk.batch.task import LABELS, Row
from glisk.cli import answering
from glisk.cli.arguments import settings_of
from glisk.config.params import StructuredOutputsParams
from glisk.config.settings import Settings
from glisk.errors import InputError, one_line
from glisk.inputs.conversation import PromptOptions
from glisk.inputs.messages import Reader
from glisk.runtime.runtime import Runtime

# The flags, besides the model and the schema, that change what a row says.
DECIDING = (
    "prompt system per_page max_tokens temperature seed fps num_frames revision chat_template "
    "max_image_tokens mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method"
).split()


def run(arguments: argparse.Namespace) -> None:
    settings, path = settings_of(arguments), Path(arguments.output)
    if path.resolve() == Path(arguments.input).resolve():
        raise InputError("--output is the input")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".tsv"):
        raise InputError(f"--output is CSV (.csv) or JSON lines (.jsonl), not {path.suffix}")
    schema = _read_schema(arguments.schema) if arguments.schema else None
    folder = settings.allowed_local_media_path
    reader = Reader(Path(folder) if folder else None, trusted=True)
    source = Source(
        arguments.input, reader, arguments.per_page, {path.resolve(), job_path(path).resolve()}
    )
    total, labels = _survey(source, arguments)
    as_csv = path.suffix.lower() == ".csv"
    table = Csv(labels, _fields(schema)) if as_csv else JsonLines()
    with open_output(path, table, _job(arguments, settings, schema), arguments.overwrite) as output:
        unclaimed = output.done()
        done = sum(unclaimed.claim(task.labels) for task in source)
        own_prompts = "prompt" in labels or "custom_id" in labels
        if len(unclaimed) and own_prompts:
            raise InputError(f"{path} answers prompts that {source.name} no longer has; {ADVICE}")
        failed = 0
        if done < total:
            settings = settings if own_prompts else _lean(arguments, settings)
            question = _question(arguments, schema)
            failed = _fill(arguments, settings, question, source, output, done, total)
    resumed = f" ({done} were there already)" if done else ""
    print(f"{path}: {total} rows{resumed}, {failed} new errors", file=sys.stderr)


def _survey(source: Source, arguments: argparse.Namespace) -> tuple[int, list[str]]:
    """Reads the whole input once, so that a fault in it shows before any work is done."""
    total, labels = 0, {"page"} if source.per_page else set()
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


def _read_schema(name: str) -> Row:
    try:
        schema = json.loads(Path(name).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the schema {name}: {one_line(error)}") from error
    if not isinstance(schema, dict):
        raise InputError(f"the schema {name} is not a JSON object")
    if isinstance(schema.get("properties"), dict) and not schema.keys() & {
        "allOf",
        "anyOf",
        "oneOf",
        "$ref",
    }:
        return {"type": "object", "additionalProperties": False} | schema
    return schema


def _fields(schema: Row | None) -> list[str]:
    """Columns, unless an answer could have something that none of them would hold."""
    closed = (
        schema and schema.get("type") == "object" and schema.get("additionalProperties") is False
    )
    return (
        list(schema.get("properties", ()))
        if schema and closed and "patternProperties" not in schema
        else []
    )


def _job(arguments: argparse.Namespace, settings: Settings, schema: Row | None) -> Row:
    def absolute(name: str) -> str:
        return str(Path(name).resolve()) if Path(name).exists() else name

    job = {
        "input": absolute(arguments.input),
        "model": absolute(settings.model),
        "dtype": settings.dtype,
        "mmproj": settings.mmproj and absolute(str(settings.mmproj)),
    }
    return job | {"schema": schema} | {name: getattr(arguments, name) for name in DECIDING}


def _lean(arguments: argparse.Namespace, settings: Settings) -> Settings:
    """Each file is seen once, so large caches would only fill memory. EVS does encode twice."""
    if arguments.enable_prefix_caching is None:
        settings = replace(settings, enable_prefix_caching=False)
    if arguments.encoder_cache_bytes is None and not settings.video_pruning_rate:
        settings = replace(settings, encoder_cache_bytes=4 << 20)
    return settings


def _question(arguments: argparse.Namespace, schema: Row | None) -> Question:
    params = answering.sampling_params(arguments)
    if schema is not None:
        params = replace(params, structured_outputs=StructuredOutputsParams(json=schema))
    options = PromptOptions(media_io_kwargs=answering.media_io_kwargs(arguments))
    return Question(arguments.prompt, arguments.system, params, options)


def _fill(
    arguments: argparse.Namespace,
    settings: Settings,
    question: Question,
    source: Source,
    output: Output,
    done: int,
    total: int,
) -> int:
    """Returns how many of the new rows are errors."""
    existing, written, failed = output.done(), 0, 0
    tasks = (task for task in source if not existing.claim(task.labels))
    with contextlib.ExitStack() as stack:

        def write(row: Row) -> None:
            nonlocal written, failed
            if not written:  # Only now is it certain that the job can run.
                output.begin()
            written, failed = written + 1, failed + bool(row.get("error"))
            output.write(row)
            advance()

        if arguments.replicas is None and not arguments.ray_address:
            runtime = Runtime(settings)
            stack.callback(runtime.close)
            runtime.check(question.params, question.options)  # Or every row would be that error.
            advance = stack.enter_context(progress(done, total))
            asyncio.run(Runner(runtime, question).run(tasks, write))
        else:
            from glisk.cluster.start import running

            replicas = 1 if arguments.replicas is None else arguments.replicas
            placement = stack.enter_context(running(settings, arguments.ray_address, replicas))
            from glisk.cluster.batching import answer_on_replicas  # Ray may be imported only now.

            advance = stack.enter_context(progress(done, total))
            answer_on_replicas(
                placement, replicas, question, source.root, tasks, total - done, write
            )
    return failed
