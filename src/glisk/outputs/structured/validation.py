"""Checks a finished answer against the keywords of its schema that no grammar enforced.

A schema's patterns may take any time to match, so that is done in a worker process.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from glisk.chat.tools.calls import Functions, Schema
from glisk.errors import InvalidAnswerError, one_line
from glisk.outputs.results import CompletionOutput
from glisk.outputs.structured.precompile import MAX_MEMORY_BYTES, MAX_SECONDS, WORKERS
from glisk.utils.workers.pool import JobLimits

QUOTED_CHARACTERS = 4000


@dataclass(frozen=True)
class OutputValidator:
    schema: Schema | None = None  # Of an answer that is no call.
    functions: Functions = field(default_factory=dict)

    def require_valid(self, answer: CompletionOutput) -> None:
        """Raises if a whole answer breaks its schema. One that was cut short already says so."""
        if answer.finish_reason != "stop" or answer.stop_reason is not None:
            return
        if self.functions and answer.tool_calls:
            for call in answer.tool_calls:
                _require_valid(
                    call.arguments, self.functions[call.name], f"the call of {call.name}"
                )
        elif self.schema is not None:
            _require_valid(answer.text, self.schema, "the answer")


def _require_valid(text: str, schema: Schema, subject: str) -> None:
    job_limits = JobLimits(f"{subject} against its schema", MAX_SECONDS, MAX_MEMORY_BYTES)
    if fault := WORKERS.call(job_limits, _fault, text, schema):
        quoted = " ".join(text[:QUOTED_CHARACTERS].splitlines())
        raise InvalidAnswerError(f"{subject} does not follow its schema: {fault}. It was: {quoted}")


def _fault(text: str, schema: Schema) -> str | None:
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry

    plain = validators.validator_for(dict(schema), default=Draft202012Validator)

    def pattern(*arguments: Any) -> Iterator[exceptions.ValidationError]:
        try:
            yield from plain.VALIDATORS["pattern"](*arguments)
        except re.error:  # It has syntax that Python lacks. The grammar has enforced that.
            return

    validator = validators.extend(plain, {"pattern": pattern})  # type: ignore[no-untyped-call]
    try:  # With an empty registry, no reference is fetched.
        errors = validator(schema, registry=Registry()).iter_errors(json.loads(text))
        error = exceptions.best_match(errors)
    except Exception as failure:  # A malformed keyword raises anything.
        return f"it could not be checked ({one_line(failure)})"
    return f"at {error.json_path}, {error.message:.300}" if error else None
