"""Carries a call's files to a node, which need share no folder with the command.

A file is sent in chunks, once for all the calls that use it at a time. The node keeps it in a file
without a name, so nothing is left there however its process ends.
"""

import asyncio
import contextlib
import functools
import io
import itertools
import os
import pickle
import tempfile
from collections.abc import AsyncIterator, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, TypeAlias, cast

from glisk.errors import ResourceError, TransientError
from glisk.media.blob import Blob

CHUNK_BYTES = 2 << 20
FILES_AT_ONCE = 2  # That are on their way to one replica.
IDLE_FILES = 4  # That a replica keeps, since the next page or stretch is mostly of the same file.

Receipt: TypeAlias = int | TransientError  # A file's number on a node, or why it is not there.


class Parcel(NamedTuple):
    message: bytes  # A pickle, which has its files as `FileMark`s.
    files: Sequence[Blob]


class FileMark(NamedTuple):
    number: int  # In its parcel.
    name: str
    password: str | None


def pack(value: object, *, shares_files: bool) -> Parcel:
    """Pickles a value. Its files on disk are set apart, unless the node can open them itself."""
    files: dict[Blob, int] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, part: Any) -> FileMark | None:
            if shares_files or not (isinstance(part, Blob) and part.path):
                return None
            return FileMark(files.setdefault(part, len(files)), part.path.name, part.password)

    message = io.BytesIO()
    Packer(message, pickle.HIGHEST_PROTOCOL).dump(value)
    return Parcel(message.getvalue(), list(files))


class ReceivedBlob(Blob):
    """A file that is opened under its own name, from which FFmpeg takes a hint of its format."""

    def __init__(self, path: Path, mark: FileMark) -> None:
        super().__init__(path, mark.password)
        self._name = mark.name

    def open(self) -> BinaryIO:
        file: Any = super().open()
        file.raw.name = self._name
        return cast(BinaryIO, file)


class UnsentBlob(Blob):
    """A file that fails on the node as it did on its way there."""

    def __init__(self, error: TransientError) -> None:
        super().__init__(Path(os.devnull))
        self._error = error

    def open(self) -> BinaryIO:
        raise type(self._error)(str(self._error))


class Inbox:
    """The files that a replica has been sent."""

    def __init__(self) -> None:
        self._files: dict[int, IO[bytes]] = {}

    def append(self, number: int, chunk: bytes) -> ResourceError | None:
        try:
            if number not in self._files:
                self._files[number] = tempfile.TemporaryFile()  # noqa: SIM115
            self._files[number].write(chunk)
            self._files[number].flush()
        except OSError as error:
            return ResourceError(f"a node cannot keep the file: {error.strerror}")
        return None

    def drop(self, number: int) -> None:
        if file := self._files.pop(number, None):
            with contextlib.suppress(OSError):
                file.close()

    def unpack(self, message: bytes, receipts: Sequence[Receipt]) -> Any:
        blob_of = functools.cache(lambda mark: self._blob(receipts[mark.number], mark))

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, mark: FileMark) -> Blob:
                return blob_of(mark)

        return Unpacker(io.BytesIO(message)).load()

    def _blob(self, receipt: Receipt, mark: FileMark) -> Blob:
        if isinstance(receipt, TransientError):
            return UnsentBlob(receipt)
        return ReceivedBlob(Path(f"/proc/{os.getpid()}/fd/{self._files[receipt].fileno()}"), mark)


@dataclass
class Delivery:
    number: int
    sending: asyncio.Task[Receipt]
    users: int = 0


class Outbox:
    """Sends files to the `Inbox` of one actor, and has it drop them after use."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._numbers = itertools.count()
        self._deliveries: dict[Hashable, Delivery] = {}  # The most recently used are last.
        self._turns = asyncio.Semaphore(FILES_AT_ONCE)

    @contextlib.asynccontextmanager
    async def delivered(self, blob: Blob) -> AsyncIterator[Receipt]:
        """Keeps a file on the node for the length of the block."""
        try:
            key = blob.version
        except TransientError as error:
            yield error
            return
        delivery = self._deliveries.pop(key, None) or self._begin(blob)
        self._deliveries[key] = delivery
        delivery.users += 1
        try:
            yield await asyncio.shield(delivery.sending)
        finally:
            delivery.users -= 1
            self._drop_idle()

    def _begin(self, blob: Blob) -> Delivery:
        number = next(self._numbers)
        return Delivery(number, asyncio.create_task(self._send(number, blob)))

    async def _send(self, number: int, blob: Blob) -> Receipt:
        async with self._turns:
            for offset in itertools.count(0, CHUNK_BYTES):
                try:
                    chunk = await asyncio.to_thread(blob.read_part, offset, CHUNK_BYTES)
                except TransientError as error:
                    return error
                if refusal := await self._actor.append.remote(number, chunk):
                    return ResourceError(str(refusal))
                if len(chunk) < CHUNK_BYTES:
                    break
        return number

    def _drop_idle(self) -> None:
        deliveries = self._deliveries.items()
        idle = [key for key, each in deliveries if not each.users and each.sending.done()]
        for key in idle[:-IDLE_FILES]:
            self._actor.drop.remote(self._deliveries.pop(key).number)
