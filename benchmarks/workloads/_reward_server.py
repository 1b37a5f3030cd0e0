"""A reward server that is sometimes slow and sometimes fails: `python _reward_server.py`. It prints its port.

It shares the cores with what is measured, so it speaks just enough HTTP. It ends when its input is closed.
"""

import asyncio
import json
import random
import re
import sys

SECONDS = 0.005
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
_ANSWER = b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
# One at a random place in each 50 and in each 20, so that every timed window holds the same share of them.
_CYCLE = 10_000
_SLOW = frozenset(start + random.Random(start).randrange(50) for start in range(0, _CYCLE, 50))
_FAILING = frozenset(start + random.Random(-start - 1).randrange(20) for start in range(0, _CYCLE, 20))
_failed_once = set()


def reward_of(tokens):
    return sum(tokens) % 101 / 100


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._request = transport, b""

    def data_received(self, data):
        self._request += data
        head, whole, body = self._request.partition(b"\r\n\r\n")
        if not whole or len(body) < int(_LENGTH.search(head)[1]):
            return
        self._request, rollout = b"", json.loads(body)
        number, later = rollout["id"], asyncio.get_running_loop().call_later
        if number % _CYCLE in _FAILING and number not in _failed_once:
            _failed_once.add(number)
            later(SECONDS, self._answer, b"503 Service Unavailable", b"{}")
        else:
            seconds = 100 * SECONDS if number % _CYCLE in _SLOW else SECONDS
            later(seconds, self._answer, b"200 OK", b'{"reward": %r}' % reward_of(rollout["tokens"]))

    def _answer(self, status, body):
        if not self._transport.is_closing():
            self._transport.write(_ANSWER % (status, len(body), body))


async def serve():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    import uvloop

    uvloop.run(serve())
