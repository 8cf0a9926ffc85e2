"""Says where an excerpt lies in its clip, for a model that is not told its frames' times."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from glisk.inputs.conversation import Conversation
from glisk.inputs.media import Media
from glisk.inputs.modalities import MediaInput
from glisk.media.times import ALL_TIME


def with_captions(given: Conversation, files: Sequence[Sequence[MediaInput]]) -> Conversation:
    """Puts a line of text before each excerpt. `files` has the pages of each of its media."""
    remaining = iter(files)

    def captioned(content: list[str | Media]) -> Iterator[str | Media]:
        for part in content:
            if isinstance(part, Media):
                yield from filter(None, map(_caption, next(remaining)))
            yield part

    turns = [
        turn if isinstance(turn.content, str) else replace(turn, content=[*captioned(turn.content)])
        for turn in given.turns
    ]
    return replace(given, turns=turns)


def _caption(media: MediaInput) -> str | None:
    during = media.options.during
    if media.kind != "video" or during == ALL_TIME:
        return None
    end = "its end" if math.isinf(during.end) else f"{during.end:.1f} seconds"
    return f"The video from {during.start:.1f} seconds to {end}:\n"
