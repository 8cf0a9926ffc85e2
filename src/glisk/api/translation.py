"""Parts of a chat completion's body, from which the other dialects build theirs."""

import contextlib
from collections.abc import Iterator, Sequence

from glisk.api.bodies import log_once
from glisk.errors import InputError, error_context, one_line
from glisk.utils.types import Json


@contextlib.contextmanager
def shape_errors(where: str) -> Iterator[None]:
    """Turns the errors of reading misshapen JSON into an `InputError` that says where it is."""
    try:
        with error_context(where):
            yield
    except InputError:  # It is a ValueError too.
        raise
    except KeyError as error:
        raise InputError(f"{where} lacks {error}") from error
    except (TypeError, AttributeError, ValueError, IndexError) as error:
        raise InputError(f"{where} is malformed: {one_line(error)}") from error


def ends_with_prefill(messages: Sequence[Json]) -> bool:
    """Returns whether the last message is the beginning of an answer."""
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and bool(last.get("content"))


def text_part(text: object) -> Json:
    return {"type": "text", "text": text}


def file_part(url: object, detail: object = None) -> Json:
    """Returns a part for a URL or bare base64, whose content decides what kind of file it is."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def tool_call(call_id: object, name: object, arguments: object) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def function_tool(name: object, description: object, parameters: object, strict: object) -> Json:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict,
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def thinking_fields(thinks: bool | None, effort: str | None, variables: Json | None = None) -> Json:
    """Returns the fields that turn reasoning on or off. They make no level of effort up."""
    if thinks and not effort:
        return {"chat_template_kwargs": {"enable_thinking": True} | (variables or {})}
    return {
        "reasoning_effort": "none" if thinks is False else effort,
        "chat_template_kwargs": variables,
    }


def leave_out(tool: Json) -> None:
    """Logs that the model is not told of a tool which the API's own server would run or define."""
    log_once(f"The tool {tool['type']!r:.60} is left out, since Glisk cannot run it.")


def named_function(name: object) -> Json:
    return {"type": "function", "function": {"name": name}}
