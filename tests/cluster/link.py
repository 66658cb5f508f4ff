"""A connection that a test can break."""

import contextlib
import json
import socket
import threading
import urllib.parse

from kubetrain.api.rendezvous import listen
from tests.cluster.kube import kubectl


class Link:
    """Passes connections on to a server, and can break them all."""

    def __init__(self, server, host="127.0.0.1"):
        self.listener, self.server, self.ends, self.is_down = listen(host), server, [], False
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                if self.is_down:
                    near.close()
                    continue
                far = socket.create_connection(self.server)
                self.ends += [near, far]
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self.pump, args=pair, daemon=True).start()

    @staticmethod
    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        self.is_down = True
        for end in self.ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def link_to_the_api_server(kubeconfig):
    """Writes a kubeconfig that leads through it."""
    config = json.loads(kubectl("config", "view", "--minify", "--flatten", "-ojson"))
    cluster = config["clusters"][0]["cluster"]
    server = urllib.parse.urlsplit(cluster["server"])
    link = Link((server.hostname, server.port))
    cluster |= {"server": f"https://127.0.0.1:{link.listener.getsockname()[1]}", "tls-server-name": server.hostname}
    kubeconfig.write_text(json.dumps(config))
    return link
