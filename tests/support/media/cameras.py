"""A network camera on loopback, which speaks RTSP, and HTTP with JPEGs or MPEG-TS."""

import base64
import contextlib
import itertools
import re
import socketserver
import struct
import threading
import time
from fractions import Fraction
from types import SimpleNamespace

import av

from support.media.visual import encoded

PASSWORD = "hunter2"
FPS = 10
FAST = {"preset": "ultrafast", "tune": "zerolatency", "g": "5", "crf": "15"}
SDP = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=Camera\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
    "a=range:npt=0-\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
    "a=fmtp:96 packetization-mode=1\r\na=control:video\r\n"
)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError, av.FFmpegError):
            if next(self.server.refusals, False):
                return
            while request := self.read_request():
                self.answer(*request)

    def read_request(self):
        lines = list(itertools.takewhile(bytes.strip, self.rfile))
        if not lines:
            return None
        method, target, protocol = lines[0].decode().split()
        pairs = (line.decode().partition(":") for line in lines[1:])
        return method, target, protocol, {name.lower(): value.strip() for name, _, value in pairs}

    def answer(self, method, target, protocol, headers):
        def reply(status, *lines, body=""):
            head = [f"{protocol} {status}", f"CSeq: {headers.get('cseq', 0)}", *lines]
            self.wfile.write(("\r\n".join(head) + "\r\n\r\n" + body).encode())

        self.server.requests.append((target, headers))
        login = base64.b64encode(f"admin:{self.server.password}".encode()).decode()
        if headers.get("authorization") != f"Basic {login}":
            reply("401 Unauthorized", 'WWW-Authenticate: Basic realm="a"', "Content-Length: 0")
        elif method == "DESCRIBE":
            reply(
                "200 OK", "Content-Type: application/sdp", f"Content-Length: {len(SDP)}", body=SDP
            )
        elif method == "SETUP":
            reply("200 OK", "Session: 1", "Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
        elif method == "PLAY":
            reply("200 OK", "Session: 1")
            self.send_rtp()
        elif method == "GET" and target.startswith("/mjpeg"):
            reply("200 OK", "Content-Type: multipart/x-mixed-replace; boundary=frame")
            self.send_jpegs()
        elif method == "GET":
            reply("200 OK", "Content-Type: video/mp2t")
            self.send_transport_stream()
        else:
            reply("200 OK")

    def scenes(self):
        """Yields what is on show, faster than it claims to, until the connection is dropped."""
        camera = self.server
        drops, stalls = camera.drops, camera.stalls
        while camera.drops == drops:
            if camera.stalls == stalls:
                yield camera.scene
            time.sleep(0.01)
        raise ConnectionAbortedError

    def frames(self):
        for number, scene in enumerate(self.scenes()):
            frame = av.VideoFrame.from_image(scene)
            frame.pts, frame.time_base = number, Fraction(1, FPS)
            yield frame

    def send_jpegs(self):
        for scene in self.scenes():
            data = encoded(scene, "JPEG")
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(data)
            self.wfile.write(head + data + b"\r\n")

    def send_transport_stream(self):
        written = []
        sink = SimpleNamespace(write=lambda data: written.append(bytes(data)))
        with av.open(sink, "w", "mpegts", options={"flush_packets": "1"}) as out:
            stream = out.add_stream("libx264", FPS, options=FAST)
            stream.width, stream.height = self.server.scene.size
            for frame in self.frames():
                out.mux(stream.encode(frame))
                self.wfile.write(b"".join(written))
                written.clear()

    def send_rtp(self):
        """Sends one NAL unit a packet (RFC 6184), within the connection (RFC 2326, 10.12)."""
        codec = av.CodecContext.create("libx264", "w")
        codec.width, codec.height = self.server.scene.size
        codec.pix_fmt, codec.time_base, codec.options = "yuv420p", Fraction(1, FPS), FAST
        numbers = itertools.count()
        for frame in self.frames():
            for packet in codec.encode(frame):
                units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
                for left, unit in zip(reversed(range(len(units))), units, strict=True):
                    kind = 96 | (0 if left else 0x80)
                    stamp = packet.pts * 90_000 // FPS
                    rtp = struct.pack(">BBHII", 0x80, kind, next(numbers) % 65536, stamp, 1) + unit
                    self.wfile.write(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)


class Camera(socketserver.ThreadingTCPServer):
    """It shows `scene`, which a test may replace."""

    daemon_threads = True

    def __init__(self, scene, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.tls = tls
        self.password = PASSWORD
        self.requests = []
        self.scene = scene
        self.drops = 0
        self.stalls = 0
        self.refusals = iter(())

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, True, do_handshake_on_connect=False)
        return connection, address

    def url(self, kind, password=PASSWORD):
        """`kind` is rtsp, mjpeg or ts."""
        scheme = "rtsp" if kind == "rtsp" else "http"
        scheme += "s" if self.tls else ""
        return f"{scheme}://admin:{password}@127.0.0.1:{self.server_address[1]}/{kind}?p={password}"

    def drop(self, refusals=0):
        """Closes its connections, and so many of the next."""
        self.refusals = iter([True] * refusals)
        self.drops += 1

    def stall(self):
        """Leaves its connections open and silent."""
        self.stalls += 1


@contextlib.contextmanager
def camera(scene, tls=None):
    with Camera(scene, tls) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.drop()
            server.shutdown()
