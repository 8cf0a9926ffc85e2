"""The program of a rank after the first: it loads its share, and repeats rank 0's calls."""

import contextlib
import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing import connection
from typing import Any, NoReturn, cast

from glisk.backends.collectives import Collectives
from glisk.backends.ops import Backend
from glisk.config.settings import Settings
from glisk.errors import GliskError, one_line
from glisk.loading.distributed import calls
from glisk.loading.distributed.group import Failed, Heartbeat
from glisk.loading.distributed.launch import Rendezvous
from glisk.loading.distributed.leader import group_seconds, parallel_rank_of
from glisk.loading.distributed.peers import Peers
from glisk.loading.load import LoadedModel, load
from glisk.models.adapters import fit_adapter
from glisk.models.shard import Shard
from glisk.prompt.prompt import Adapter
from glisk.step import Chunk, EmbeddingRows

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25


class LeaderConnection:
    """The connection to rank 0. When it closes, the process ends, whatever it is waiting for."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        caller = socket.create_connection(rendezvous.address)
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_address: str = caller.getsockname()[0]
        self.messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._connection = connection.Connection(caller.detach())
        self._sending = threading.Lock()
        connection.answer_challenge(self._connection, rendezvous.secret)
        connection.deliver_challenge(self._connection, rendezvous.secret)
        self.send(rendezvous.rank)
        for work in (self._listen, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)

    def _listen(self) -> NoReturn:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self.messages.put(self._connection.recv())
        os._exit(0)

    def _beat(self) -> NoReturn:
        with contextlib.suppress(OSError):
            while True:
                self.send(Heartbeat())
                time.sleep(HEARTBEAT_SECONDS)
        os._exit(0)


class FollowerPeers(Peers):
    def __init__(self, rendezvous: Rendezvous, link: LeaderConnection, store_port: int) -> None:
        self._rendezvous = rendezvous
        self._link = link
        self._store_port = store_port

    def join(self, settings: Settings, ops: Backend) -> Shard:
        from glisk.backends.torch.collectives import TorchCollectives, join_store

        store = join_store(self._rendezvous.address[0], self._store_port, group_seconds(settings))
        self._link.send(None)
        place = parallel_rank_of(self._rendezvous.rank, settings)
        collectives = TorchCollectives(cast(Any, ops), place, store, self._link.own_address)
        return Shard(place, cast(Collectives, collectives), settings.enable_expert_parallel)

    def all_min(self, value: int) -> int:
        self._link.send(value)
        minimum: int = self._link.messages.get()
        return minimum


class Follower:
    def __init__(self, model: LoadedModel, link: LeaderConnection) -> None:
        self._model = model
        self._runner = model.runner
        self._shard = model.runner.decoder.config.shard
        assert self._shard.collectives
        self._collectives = self._shard.collectives
        self._link = link
        self._adapters: dict[int, Adapter] = {}

    def act(self, call: calls.RankCall) -> None:
        match call:
            case calls.Forward(chunks):
                self._forward(chunks)
            case calls.ShareTokens(picks):
                self._collectives.share_tokens(picks)
            case calls.LoadAdapter(number, lora):
                model = self._model
                renames = model.family.renames(model.checkpoint.config)
                self._adapters[number] = fit_adapter(
                    lora, model.lora_targets, renames, self._runner.ops, has_towers=False
                )
            case calls.DropAdapter(number):
                del self._adapters[number]
            case calls.ReadBlocks(kind, blocks):
                self._link.send(self._runner.read_blocks(kind, blocks)())
            case calls.WriteBlocks(kind, blocks, values):
                self._runner.write_blocks(kind, blocks, values)

    def _forward(self, told: Sequence[calls.ChunkCall]) -> None:
        shapes = [span.shape for call in told for span in call.spans]
        shared = iter(self._collectives.take_shared(shapes))
        chunks: list[Chunk] = []
        for call in told:
            spans = [
                EmbeddingRows(offset, next(shared), range(shape[0]), bidirectional)
                for offset, shape, bidirectional in call.spans
            ]
            adapter = None if call.adapter is None else self._adapters[call.adapter]
            chunks.append(replace(call.chunk, embedding_rows=spans, adapter=adapter))
        if self._shard.has_vocabulary:  # Scoring a prompt needs its part of the head.
            self._runner.forward(chunks)
        else:
            self._runner.decoder.forward(chunks)


def follow(rendezvous: Rendezvous) -> NoReturn:
    """Runs until rank 0 goes, or until an error, which it tells rank 0 of."""
    link = LeaderConnection(rendezvous)
    logging.getLogger("glisk").setLevel(logging.ERROR)  # Rank 0 gives the same warnings.
    try:
        settings, store_port = link.messages.get()
        model = load(settings, FollowerPeers(rendezvous, link, store_port))
        link.send(None)
        follower = Follower(model, link)
        with model.runner.on_device():
            while True:
                follower.act(link.messages.get())
    except Exception as error:
        if not isinstance(error, GliskError):
            log.exception("Rank %d failed", rendezvous.rank)
        link.send(Failed(one_line(error)))
    finally:
        os._exit(1)  # Ending the groups in order would wait for ranks that may never come.


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Rank 0 may be told too, and still drain.
    follow(pickle.load(sys.stdin.buffer))
