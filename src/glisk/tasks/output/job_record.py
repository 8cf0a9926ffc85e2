"""OUTPUT.job.json, which records all that decides a table's rows.

It holds {"version": 1, "job": {...}}. It is written before the first row, and a run that would give
other rows is refused. An entry that is absent or null has its default value.
"""

import json
from dataclasses import fields
from pathlib import Path

from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.tasks.output.files import atomic_output
from glisk.utils.types import Json

VERSION = 1
ADVICE = "choose another --output, or start again with --overwrite"
# Earlier releases did not always record these, so their absence says nothing.
UNRECORDED = (
    "device max_model_len kv_cache_memory_bytes chat_template_text encoding folder label".split()
)
UNRECORDED_SPEECH_MODEL = "openai/whisper-small"  # Release 0.1's default, recorded as null.


def job_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.job.json")


def read_job(output: Path) -> Json | None:
    """Returns the job that is recorded beside a table, or None if there is no such record."""
    try:
        saved = json.loads(job_path(output).read_bytes())
        version = saved["version"]
        job = dict(saved["job"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version != VERSION:
        raise InputError(f"{output} was begun by a newer Glisk; {ADVICE}")
    if job.get("transcribe") and not job.get("transcribe_model"):
        job["transcribe_model"] = UNRECORDED_SPEECH_MODEL
    if job.get("fields"):  # Release 0.1 also recorded a schema that it made of them.
        job["schema"] = None
    return job


def write_job(output: Path, job: Json) -> None:
    record = {"version": VERSION, "job": dict.fromkeys(UNRECORDED) | job}
    with atomic_output(job_path(output)) as file:
        file.write(json.dumps(record, indent=1).encode())


def require_same_job(output: Path, job: Json) -> None:
    """Refuses to add rows to a table that another job began."""
    if (saved := read_job(output)) is None:
        raise InputError(f"{output} exists, and has no record of its job; {ADVICE}")
    defaults = {option.name: option.default for option in fields(Settings)}
    ours, theirs = (
        defaults | _without_nulls(each) for each in (json.loads(json.dumps(job)), saved)
    )
    unknown = set(UNRECORDED) - saved.keys()
    names = [name for name in {**job, **saved} if name not in unknown]
    if changed := [name for name in names if ours.get(name) != theirs.get(name)]:
        raise InputError(f"{output} was made with another {' and '.join(changed)}; {ADVICE}")


def _without_nulls(job: Json) -> Json:
    return {name: value for name, value in job.items() if value is not None}
