"""What the later turns of a conversation will repeat, in any dialect."""

import json
from typing import Any

from glisk.api.dialect import HttpRequest
from glisk.api.forms import is_form
from glisk.inputs.parts import MEDIA_PARTS
from glisk.utils import json_text

MEDIA_KEYS = (*MEDIA_PARTS, "source", "images", "file_data", "file_url")
PREFIX_CHARACTERS = 4096


def affinity_key(call: HttpRequest) -> str:
    """Returns the first picture or clip, or else the opening text."""
    if is_form(
        call
    ):  # Each has a random boundary, so uploads go to the replica that is least busy.
        return call.body[:PREFIX_CHARACTERS].hex()
    try:
        return json.dumps(_opening(json_text.parse(call.body, "the body")), sort_keys=True)
    except (ValueError, AttributeError, RecursionError):  # A replica will say what is wrong.
        return ""


def _opening(body: Any) -> object:
    messages = body.get("messages") or body.get("input")
    if not isinstance(messages, list):
        return body.get("images") or json.dumps(messages or body.get("prompt"))[:PREFIX_CHARACTERS]
    for message in messages:
        content = message.get("content")
        for part in [message, *(content if isinstance(content, list) else ())]:
            if isinstance(part, dict) and (media := [part[k] for k in MEDIA_KEYS if part.get(k)]):
                return media
    users = (index for index, message in enumerate(messages) if message.get("role") == "user")
    first_user = next(users, 0)
    return json.dumps(messages[: first_user + 1], sort_keys=True)[:PREFIX_CHARACTERS]
