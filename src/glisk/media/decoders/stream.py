"""Plays one connection to a stream or a camera. Only commands come here, never the server."""

import contextlib
import errno
import ssl
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import av
from av.container import InputContainer
from av.stream import Stream
from av.video.stream import VideoStream

from glisk.errors import InputError
from glisk.media import bands
from glisk.media.appearance import WHITE
from glisk.media.audio import Samples
from glisk.media.decoders import container as containers
from glisk.media.decoders.audio import mono_blocks
from glisk.media.decoders.certificates import PinnedTunnel, certificate_fault
from glisk.media.decoders.container import Track
from glisk.media.decoders.sound_track import TrackChoice, TrackReader
from glisk.media.decoders.video_frame import frame_bands
from glisk.media.limits import MediaLimits
from glisk.media.pacing import paced
from glisk.media.stream_address import MACOS_CAMERAS, StreamAddress

PLAIN_PROTOCOLS = "http,tcp,crypto,rtp,udp"  # No playlist may name a file.
OPTIONS = {
    "format_whitelist": f"{containers.OPTIONS['format_whitelist']},rtsp,hls",
    "protocol_whitelist": f"{PLAIN_PROTOCOLS},https,tls",
    "rtsp_transport": "tcp",  # UDP loses packets, which would look like changes.
    "allowed_media_types": "video",
    "http_proxy": "none",
    "reconnect": "1",  # Within a recording, whose server may not wait for the model.
    "reconnect_delay_max": "3",
    "tls_verify": "1",
    "analyzeduration": "500000",  # Microseconds. No frame comes until this is over.
    "fpsprobesize": "0",
}
# FFmpeg would otherwise hold back seconds of sound, to see whether it is what its header says.
AT_ONCE = {"max_probe_packets": "1", "analyzeduration": "100000"}
LIVE_BLOCK_SAMPLES = 512
DEVICE_OPTIONS = {MACOS_CAMERAS: {"framerate": "30"}}  # Apple's cameras refuse FFmpeg's 29.97.
DEVICE_POLL_SECONDS = 0.01
# For these FFmpeg makes times up, at 25 frames a second.
UNTIMED = {"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc", "vvc", "avi"}


def play(
    address: StreamAddress, fps: float, limits: MediaLimits
) -> Iterator[bool | bands.BandHeader | bytes]:
    """Yields whether the source is live, and then frames that are timed from the first."""
    with _errors(limits), _connected(address, limits, OPTIONS) as container:
        stream = containers.tracks(container)[0]
        is_live = not _is_recording(container, stream)
        yield is_live
        frames = _decoded(container, stream, limits)
        for seconds, frame in paced(_timed(frames, container, stream, is_live), fps):
            yield from frame_bands(frame, stream, WHITE, seconds)


def listen(
    source: StreamAddress | Path, choice: TrackChoice, limits: MediaLimits
) -> Iterator[bool | Samples]:
    """Yields whether a stream, a microphone, a pipe or a file is endless, and then its sound."""
    with _errors(limits), contextlib.ExitStack() as stack:
        if isinstance(source, Path):
            file = stack.enter_context(source.open("rb", buffering=0))
            options = containers.OPTIONS | AT_ONCE
            container = av.open(file, "r", container_options=options, **containers.LENIENT_METADATA)
            stack.enter_context(container)
        else:
            options = OPTIONS | AT_ONCE | {"allowed_media_types": "audio"}
            container = stack.enter_context(_connected(source, limits, options))
        reader = TrackReader(container, choice, lambda stream: _packets(container, stream, limits))
        yield isinstance(source, StreamAddress) and not _is_recording(container, reader.stream)
        yield from mono_blocks(reader.frames_from(0), LIVE_BLOCK_SAMPLES)


@contextlib.contextmanager
def _errors(limits: MediaLimits) -> Iterator[None]:
    try:
        yield
    except av.ExitError:
        raise _timeout_error(limits) from None
    except (av.FFmpegError, OSError) as error:  # The whole message would have the URL.
        raise InputError(getattr(error, "strerror", None) or type(error).__name__) from None


@contextlib.contextmanager
def _connected(
    address: StreamAddress, limits: MediaLimits, options: dict[str, str]
) -> Iterator[InputContainer]:
    if address.tls and address.fingerprints:
        host = urlsplit(address.location).netloc.rpartition("@")[2]
        options = options | {"protocol_whitelist": PLAIN_PROTOCOLS, "headers": f"Host: {host}\r\n"}
        with (
            PinnedTunnel(address.tls, address.fingerprints).listening() as tunnel,
            _open(address.without_tls(tunnel), None, options, limits) as container,
        ):
            yield container
    else:
        with _open_directly(address, limits, options) as container:
            yield container


def _open_directly(
    address: StreamAddress, limits: MediaLimits, options: dict[str, str]
) -> InputContainer:
    if driver := address.device_format:
        return _open(address.location, driver, DEVICE_OPTIONS.get(driver, {}), limits)
    if authorities := ssl.get_default_verify_paths().cafile:
        options = options | {"ca_file": authorities}
    try:
        return _open(address.location, None, options, limits)
    except av.FFmpegError as error:
        if not (address.tls and error.errno == errno.EIO):
            raise
        if fault := certificate_fault(address.tls, limits.stream_seconds):
            raise InputError(fault) from None
        raise


def _open(
    location: str, driver: str | None, options: dict[str, str], limits: MediaLimits
) -> InputContainer:
    container: InputContainer = av.open(
        location,
        "r",
        driver,
        container_options=options,
        timeout=limits.stream_seconds,
        **containers.LENIENT_METADATA,
    )
    return container


def _is_recording(container: InputContainer, stream: Stream) -> bool:
    """Returns whether it has an end. Some cameras claim a huge length for endless JPEGs."""
    kind = containers.format_name(container)
    if kind in ("rtsp", "hls"):
        return bool(container.duration)
    return kind != "mpjpeg" and (stream.frames > 0 or (container.size or 0) > 0)


def _packets(
    container: InputContainer, stream: Track, limits: MediaLimits
) -> "Iterator[av.Packet[Track]]":
    """Yields packets as they arrive. It polls, since AVFoundation does not block."""
    last = time.monotonic()
    while time.monotonic() - last < limits.stream_seconds:
        with contextlib.suppress(av.BlockingIOError):
            for packet in container.demux(stream):
                yield packet
                last = time.monotonic()
            return
        time.sleep(DEVICE_POLL_SECONDS)
    raise _timeout_error(limits)


def _timeout_error(limits: MediaLimits) -> InputError:
    return InputError(f"it sent nothing for {limits.stream_seconds:g} s")


def _decoded(
    container: InputContainer, stream: VideoStream, limits: MediaLimits
) -> Iterator[av.VideoFrame]:
    """Yields the frames, less the damaged ones, which would look like changes."""
    stream.codec_context.options = {"max_pixels": str(2 * limits.frame_pixels)}
    limits.check_frame((stream.codec_context.width, stream.codec_context.height))
    for packet in _packets(container, stream, limits):
        with contextlib.suppress(av.FFmpegError):
            for frame in packet.decode():
                limits.check_frame((frame.width, frame.height))
                if not frame.is_corrupt:
                    yield frame


def _timed(
    frames: Iterator[av.VideoFrame], container: InputContainer, stream: VideoStream, is_live: bool
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Times frames by their timestamps, or live ones by arrival where those are missing or jump."""
    kind = containers.format_name(container)
    may_jump = is_live or kind in containers.BROADCAST
    max_step = containers.JUMP_SECONDS if may_jump else float("inf")
    seconds = 0.0
    last_stamp = last_arrival = None
    for frame in frames:
        arrival = time.monotonic()
        stamp = None if kind in UNTIMED else frame.time
        if stamp is not None and last_stamp is not None and 0 < stamp - last_stamp <= max_step:
            seconds += stamp - last_stamp
        elif last_arrival is not None:
            seconds += arrival - last_arrival if is_live else containers.frame_time(stream)
        last_stamp = stamp
        last_arrival = arrival
        yield seconds, frame
