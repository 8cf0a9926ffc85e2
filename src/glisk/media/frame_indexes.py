"""Remembers the indexes of files that are read from their start, so that each part need not be."""

import contextlib
import pickle
from collections.abc import Callable

from glisk.errors import LimitError
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.media.stored_video import FrameIndex
from glisk.media.times import TimeRange
from glisk.utils.lru import LruCache

INDEX_BYTES = 128 << 20  # An hour's takes about 2 MB, or 6 MB if every frame is a key frame.

_INDEXES: LruCache[FrameIndex] = LruCache(INDEX_BYTES)


def index_for(
    blob: Blob, during: TimeRange, limits: MediaLimits, make: Callable[[TimeRange], FrameIndex]
) -> FrameIndex:
    """Returns an index that covers the range. One that falls short is made anew for twice as long,
    so all of a file's parts together cost a few passes over it.
    """
    if not blob.is_on_disk:  # An upload's index would outlive its request.
        return make(during)
    key = blob.version, limits
    known = _INDEXES.use(key)
    if known and during.end <= known.complete_until:
        return known
    index = None
    if known and during.end < 2 * known.complete_until:
        with contextlib.suppress(LimitError):  # The range itself may be within the limits.
            index = make(TimeRange(0, 2 * known.complete_until))
    index = index or make(during)
    if index.complete_until:
        _INDEXES.put(key, index, len(pickle.dumps(index)))
    return index
