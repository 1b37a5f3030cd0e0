"""A web server for a folder, on loopback, that misbehaves on demand and notes what it is asked."""

import threading
import zlib
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Asked(NamedTuple):
    method: str
    path: str
    login: str | None
    size: int
    downloads: bool


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.faults = deque()
        """One for each GET to come: a status, "reset", "stall", "short", or a function to call first.

        A GET of the first byte alone, which is for an object's size, gets none and counts as no download.
        """
        self.always = None
        self.ranges = self.etags = True
        self.rewrite = None
        """`rewrite(request, status, headers, body)` may give other such three, or a whole answer's bytes."""
        self.stalled, self.hung_up = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def sent(self):
        return sum(asked.size for asked in self.asked)

    def handle_error(self, *_):
        pass  # Clients hang up.


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, fault = self.server, None
        if downloads := self.command == "GET" and self.headers["Range"] != "bytes=0-0":
            fault = server.always
            with suppress(IndexError):
                fault = server.faults.popleft()
        if callable(fault):
            fault()
        file = server.folder / unquote(urlsplit(self.path).path[1:])
        if (by_query := server.folder / self.path[1:]).is_file() and "?" in self.path:
            file = by_query
        status = fault if isinstance(fault, int) else 200 if file.is_file() else 404
        # Like S3's, an error repeats the request.
        data = file.read_bytes() if status == 200 else f"{self.path} {self.headers}".encode()
        headers = {"ETag": f'"{zlib.crc32(data)}"'} if server.etags else {}
        headers["Last-Modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        if status == 200 and server.ranges and (span := self.headers["Range"]):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            status, data = 206 if first < len(data) else 416, data[first : last + 1]
        body = b"" if self.command == "HEAD" else data[: len(data) // 2] if fault == "short" else data
        asked = Asked(
            self.command, self.path, self.headers["Authorization"], len(body) * downloads, downloads
        )
        server.asked.append(asked)
        self.close_connection = fault in ("reset", "stall", "short")
        headers["Content-Length"] = len(data)
        if server.rewrite and (answer := server.rewrite(self, status, headers, body)):
            if isinstance(answer, bytes):
                self.close_connection = True
                self.wfile.write(answer)
                return
            status, headers, body = answer
        if fault == "stall":
            server.stalled.release()
            with suppress(OSError):
                self.rfile.read()
            server.hung_up.release()
        elif fault != "reset":
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()
