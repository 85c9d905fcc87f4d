"""The one way out of a sandbox that has no network: a port that leads to the gateway.

A socket stays in the network in which it was made. So the sandbox's first program makes one that
listens, and hands it out to the runner, which accepts its connections.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

LAUNCHER = """
import os, signal, socket, sys
with socket.socket(fileno=int(sys.argv[1])) as runner:
    with socket.create_server(("127.0.0.1", int(sys.argv[2]))) as listener:
        socket.send_fds(runner, [b"!"], [listener.fileno()])
for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored_by_python, signal.SIG_DFL)
os.execv("/bin/sh", ["sh", "-c", sys.argv[3]])
"""
_START_SECONDS = 60


def listener_from(channel: socket.socket) -> socket.socket | None:
    """None if the sandbox did not start."""
    channel.settimeout(_START_SECONDS)
    with contextlib.suppress(OSError):
        for descriptor in socket.recv_fds(channel, 1, 1)[1]:
            return socket.socket(fileno=descriptor)
    return None


@contextlib.asynccontextmanager
async def forwarding(listener: socket.socket, port: int) -> AsyncIterator[None]:
    writers: set[asyncio.StreamWriter] = set()

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()
        writers.discard(writer)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            replies, requests = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, requests), copy(replies, writer))

    with contextlib.closing(await asyncio.start_server(connect, sock=listener)):
        try:
            yield
        finally:
            for writer in writers:
                writer.close()
