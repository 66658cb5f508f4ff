"""Horovod's rendezvous, in place of horovodrun's: a table of the ranks' addresses, served over HTTP by rank 0."""

import contextlib
import os
import socketserver
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from kubetrain.api.errors import FieldError
from kubetrain.distributed.world import World


class _Table(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, host: str) -> None:
        super().__init__((host, 0), _Request)
        self.values: dict[str, bytes] = {}


class _Request(BaseHTTPRequestHandler):
    server: _Table
    timeout = 10

    def do_GET(self) -> None:
        value = self.server.values.get(self.path)
        self._answer(HTTPStatus.NOT_FOUND if value is None else HTTPStatus.OK, value or b"")

    def do_PUT(self) -> None:
        self.server.values[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(HTTPStatus.OK)

    def do_DELETE(self) -> None:
        self._answer(HTTPStatus.OK)  # A rank says that it is done. The whole table goes soon after.

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _answer(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def rendezvous(world: World) -> Iterator[dict[str, str]]:
    """The variables that `hvd.init()` reads. The table is served only until every rank has left this."""
    address = os.environ.get("MASTER_ADDR", "127.0.0.1") if world.size > 1 else "127.0.0.1"
    if ":" in address:
        raise FieldError(("strategy",), f"horovod meets over IPv4 only, and rank 0 is at {address}. Write ddp.")
    is_local = address in ("127.0.0.1", "localhost")
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(_served("127.0.0.1" if is_local else "0.0.0.0")) if world.rank == 0 else None
        places = world.gather((port, world.local_rank))
        # Pods may hold unequal numbers of ranks under torchrun, so these are counted and not worked out.
        alike = [rank for rank, (_, local_rank) in enumerate(places) if local_rank == world.local_rank]
        variables = {
            "CONTROLLER": "gloo",
            "CPU_OPERATIONS": "gloo",
            "GLOO_RENDEZVOUS_ADDR": address,
            "GLOO_RENDEZVOUS_PORT": places[0][0],
            "HOSTNAME": f"from-rank-{world.rank - world.local_rank}",  # Only groups the ranks of a pod.
            "RANK": world.rank,
            "SIZE": world.size,
            "LOCAL_RANK": world.local_rank,
            "LOCAL_SIZE": world.local_size,
            "CROSS_RANK": alike.index(world.rank),
            "CROSS_SIZE": len(alike),
        }
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "lo" if is_local else "").partition(",")[0]
        variables["GLOO_IFACE"] = os.environ.get("HOROVOD_GLOO_IFACE", interface)
        yield {f"HOROVOD_{name}": str(value) for name, value in variables.items()}
        world.barrier()


@contextlib.contextmanager
def _served(host: str) -> Iterator[int]:
    with _Table(host) as table:
        threading.Thread(target=table.serve_forever, args=(0.01,), name="rendezvous", daemon=True).start()
        try:
            yield table.server_address[1]
        finally:
            table.shutdown()
