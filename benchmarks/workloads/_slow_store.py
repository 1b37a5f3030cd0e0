"""A folder as a bucket that answers late: `python _slow_store.py FOLDER SECONDS`. It prints its port.

It shares the cores with what is measured, so it does the least that it can: it speaks just enough of S3 to
list and to send whole objects, from memory. It ends when its input is closed.
"""

import select
import socket
import sys
import time
from collections import deque
from pathlib import Path

BUCKET = "photos"
_HEAD = (
    b'HTTP/1.1 200 OK\r\nETag: "1"\r\n'
    b"Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\nContent-Length: %d\r\n\r\n"
)
_ENTRY = (
    '<Contents><Key>{}</Key><Size>{}</Size><ETag>"1"</ETag>'
    "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
)


def answers_of(root):
    files = {str(file.relative_to(root)): file.read_bytes() for file in sorted(root.glob("*/*"))}
    entries = "".join(_ENTRY.format(key, len(data)) for key, data in files.items())
    bodies = {f"/{BUCKET}/{key}": data for key, data in files.items()}
    bodies[f"/{BUCKET}?list-type=2"] = f"<ListBucketResult>{entries}</ListBucketResult>".encode()
    return {path.encode(): _HEAD % len(body) + body for path, body in bodies.items()}


def serve(answers, delay):
    listener, poll = socket.create_server(("127.0.0.1", 0), backlog=1024), select.epoll()
    poll.register(listener, select.EPOLLIN)
    poll.register(sys.stdin, select.EPOLLIN)
    print(listener.getsockname()[1], flush=True)
    clients, due = {}, deque()
    while True:
        for descriptor, _ in poll.poll(max(due[0][0] - time.monotonic(), 0) if due else -1):
            if descriptor == sys.stdin.fileno():
                return
            if descriptor == listener.fileno():
                client, _ = listener.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
                clients[client.fileno()] = client
                poll.register(client, select.EPOLLIN)
            elif request := _quietly(clients[descriptor].recv, 65536):
                due.append(
                    (time.monotonic() + delay, clients[descriptor], answers[request.split(b" ", 2)[1]])
                )
            else:
                clients.pop(descriptor).close()
        while due and due[0][0] <= time.monotonic():
            _, client, answer = due.popleft()
            _quietly(client.sendall, answer)


def _quietly(call, argument):
    try:
        return call(argument)
    except OSError:  # The client has gone.
        return None


if __name__ == "__main__":
    serve(answers_of(Path(sys.argv[1])), float(sys.argv[2]))
