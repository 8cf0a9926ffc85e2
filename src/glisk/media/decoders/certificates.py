"""A camera's TLS certificate: why it is not trusted, and connections that are pinned to it."""

import asyncio
import contextlib
import hashlib
import socket
import ssl
import threading
from collections.abc import Collection, Iterator

from glisk.errors import InputError
from glisk.media.stream_address import FINGERPRINT_VARIABLE, HostPort

LOOPBACK = "127.0.0.1"
CHUNK_BYTES = 1 << 16


def _unverified_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def _fingerprint(connection: ssl.SSLSocket | ssl.SSLObject) -> str:
    return hashlib.sha256(connection.getpeercert(binary_form=True) or b"").hexdigest()


def _handshake(endpoint: HostPort, context: ssl.SSLContext, timeout: float) -> str:
    """Connects, sends nothing, and returns the certificate's fingerprint."""
    with (
        socket.create_connection(endpoint, timeout) as plain,
        context.wrap_socket(plain, server_hostname=endpoint.host) as connection,
    ):
        return _fingerprint(connection)


def certificate_fault(endpoint: HostPort, timeout: float) -> str | None:
    """Returns what is wrong with the certificate, if anything. FFmpeg only says "I/O error"."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    with contextlib.suppress(OSError):
        try:
            _handshake(endpoint, context, timeout)
        except ssl.SSLCertVerificationError as error:
            fingerprint = _handshake(endpoint, _unverified_context(), timeout)
            return (
                f"its certificate is not trusted ({error.verify_message.rstrip('.')}); if it is "
                f"the camera's own, set {FINGERPRINT_VARIABLE}={fingerprint}"
            )
    return None


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(CHUNK_BYTES):
            writer.write(data)
            await writer.drain()


class PinnedTunnel:
    """Carries plain connections from loopback to a camera, over TLS.

    FFmpeg cannot pin a certificate: it insists on the host's name and the dates, which a camera's
    own seldom has right. Here each connection's certificate is compared with the `fingerprints`
    before a byte is sent.
    """

    def __init__(self, endpoint: HostPort, fingerprints: Collection[str]) -> None:
        self._endpoint = endpoint
        self._fingerprints = fingerprints
        self._fault: str | None = None
        self._closed = asyncio.Event()

    @contextlib.contextmanager
    def listening(self) -> Iterator[HostPort]:
        """Yields where to connect. If the tunnel failed, its error replaces the block's."""
        loop = asyncio.new_event_loop()
        runner = asyncio.Runner(loop_factory=lambda: loop)
        with socket.create_server((LOOPBACK, 0)) as listener:
            thread = threading.Thread(target=self._run, args=(runner, listener), daemon=True)
            thread.start()
            try:
                yield HostPort(*listener.getsockname())
            except Exception:
                if self._fault:
                    raise InputError(self._fault) from None
                raise
            finally:
                loop.call_soon_threadsafe(self._closed.set)
                thread.join()

    def _run(self, runner: asyncio.Runner, listener: socket.socket) -> None:
        with runner:  # It cancels the connections that are left.
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        with contextlib.closing(await asyncio.start_server(self._carry, sock=listener)):
            await self._closed.wait()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(writer):
            try:
                from_camera, to_camera = await asyncio.open_connection(
                    *self._endpoint, ssl=_unverified_context()
                )
            except OSError as error:
                self._fault = error.strerror or "it closed the connection"
                return
            try:
                found = _fingerprint(to_camera.get_extra_info("ssl_object"))
                if found in self._fingerprints:
                    await asyncio.gather(_copy(reader, to_camera), _copy(from_camera, writer))
                else:
                    self._fault = f"its certificate, {found}, is not in {FINGERPRINT_VARIABLE}"
            finally:
                to_camera.transport.abort()
