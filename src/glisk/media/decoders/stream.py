"""Plays one connection to a stream or a camera. Only `watch` comes here, never the server."""

import contextlib
import ssl
import time
from collections.abc import Iterator

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from glisk.errors import InputError
from glisk.media import bands
from glisk.media.appearance import WHITE
from glisk.media.decoders import container as containers
from glisk.media.decoders.video import check_size
from glisk.media.decoders.video_frame import picture_of, pose_of
from glisk.media.limits import MediaLimits
from glisk.media.pacing import paced
from glisk.media.stream_address import StreamAddress

OPTIONS = {
    "format_whitelist": f"{containers.OPTIONS['format_whitelist']},rtsp,hls",
    "protocol_whitelist": "http,https,tcp,tls,crypto,rtp,udp",  # No playlist may name a file.
    "rtsp_transport": "tcp",  # UDP loses packets, which would look like changes.
    "allowed_media_types": "video",
    "http_proxy": "none",
    "reconnect": "1",  # Within a recording, whose server may not wait for the model.
    "reconnect_delay_max": "3",
    "tls_verify": "1",
    "analyzeduration": "500000",  # Microseconds. No frame comes until this is over.
    "fpsprobesize": "0",
}
# For these FFmpeg makes times up, at 25 frames a second.
UNTIMED = {"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc", "vvc", "avi"}


def play(
    address: StreamAddress, fps: float, limits: MediaLimits
) -> Iterator[bool | bands.Opening | bytes]:
    """Yields whether the source is live, and then frames that are timed from the first."""
    try:
        with _open(address, limits) as container:
            stream = containers.tracks(container)[0]
            is_live = not _is_recording(container, stream)
            yield is_live
            frames = _decoded(container, stream, limits)
            for seconds, frame in paced(_timed(frames, container, stream, is_live), fps):
                yield from bands.split(picture_of(frame), pose_of(frame, stream), WHITE, seconds)
    except av.ExitError:
        raise InputError(f"it sent nothing for {limits.stream_seconds:g} s") from None
    except (av.FFmpegError, OSError) as error:  # The whole message would have the URL.
        raise InputError(getattr(error, "strerror", None) or type(error).__name__) from None


def _open(address: StreamAddress, limits: MediaLimits) -> InputContainer:
    options = {} if address.device_format else dict(OPTIONS)
    if authorities := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = authorities
    container: InputContainer = av.open(
        address.location,
        "r",
        address.device_format,
        container_options=options,
        timeout=limits.stream_seconds,
        **containers.LENIENT_METADATA,
    )
    return container


def _is_recording(container: InputContainer, stream: VideoStream) -> bool:
    """Returns whether it has an end. Some cameras claim a huge length for endless JPEGs."""
    kind = containers.format_name(container)
    if kind in ("rtsp", "hls"):
        return bool(container.duration)
    return kind != "mpjpeg" and (stream.frames > 0 or (container.size or 0) > 0)


def _decoded(
    container: InputContainer, stream: VideoStream, limits: MediaLimits
) -> Iterator[av.VideoFrame]:
    """Leaves out damaged frames, which would look like changes."""
    stream.codec_context.options = {"max_pixels": str(2 * limits.frame_pixels)}
    check_size(stream.codec_context.width, stream.codec_context.height, limits)
    for packet in container.demux(stream):
        with contextlib.suppress(av.FFmpegError):
            for frame in packet.decode():
                check_size(frame.width, frame.height, limits)
                if not frame.is_corrupt:
                    yield frame


def _timed(
    frames: Iterator[av.VideoFrame], container: InputContainer, stream: VideoStream, is_live: bool
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Goes by timestamps. Where those are missing or jump, live frames go by when they arrive."""
    kind = containers.format_name(container)
    may_jump = is_live or kind in containers.BROADCAST
    longest_step = containers.JUMP_SECONDS if may_jump else float("inf")
    seconds = 0.0
    last_stamp = last_arrival = None
    for frame in frames:
        arrival = time.monotonic()
        stamp = None if kind in UNTIMED else frame.time
        if stamp is not None and last_stamp is not None and 0 < stamp - last_stamp <= longest_step:
            seconds += stamp - last_stamp
        elif last_arrival is not None:
            seconds += arrival - last_arrival if is_live else containers.frame_time(stream)
        last_stamp = stamp
        last_arrival = arrival
        yield seconds, frame
