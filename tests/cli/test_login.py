"""The kubeconfigs that clouds and companies hand out, against a server that notes what reaches it."""

import base64
import json
import select
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
import yaml

import kubetrain as kt
from kubetrain.client.connection import JOBS, Connection

pytestmark = pytest.mark.filterwarnings("error::urllib3.exceptions.InsecureRequestWarning")
PAST, FUTURE = "2001-01-01T00:00:00.123456789Z", "2999-01-01T00:00:00Z"


def jwt(seconds):
    claims = json.dumps({"exp": int(time.time()) + seconds}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.x"


class Handler(BaseHTTPRequestHandler):
    """An API server with no jobs and no pods, an OIDC issuer and a proxy."""

    def do_GET(self):
        if self.path.endswith("openid-configuration"):
            return self.answer(200, {"token_endpoint": self.server.url})
        self.user = (self.connection.getpeercert() or {}).get("subject", [[["", None]]])[0][0][1]
        self.server.seen.append(self)
        if self.headers["Authorization"] == "Bearer revoked":
            return self.answer(401, {})
        return self.answer(400 if "/exec" in self.path else 200, {"items": [], "metadata": {"resourceVersion": "1"}})

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.answer(200, {"id_token": jwt(3600), "refresh_token": form["refresh_token"][0] + "+"})

    def do_CONNECT(self):
        self.server.seen.append(self)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(other, [], [])[0][0]).recv(2**16):
                other[source].sendall(data)

    def answer(self, code, body):
        self.send_response(code)
        self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Each certificate is its own authority."""
    folder = tmp_path_factory.mktemp("keys")
    for name in ("server", "ann", "bob"):
        request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -out {name}.crt"
        names = f"-keyout {name}.key -addext subjectAltName=DNS:{name},DNS:localhost"
        subprocess.run(["openssl", *request.split(), *names.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def servers(keys):
    api, proxy = both = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(keys / "server.crt", keys / "server.key")
    tls.verify_mode = ssl.CERT_OPTIONAL
    for name in ("ann", "bob"):
        tls.load_verify_locations(keys / f"{name}.crt")
    api.socket, api.url = tls.wrap_socket(api.socket, server_side=True), f"https://localhost:{api.server_port}"
    for each in both:
        each.seen = []
        threading.Thread(target=each.serve_forever, args=(0.01,), daemon=True).start()
    yield api, proxy
    for each in both:
        each.shutdown()
        each.server_close()


@pytest.fixture
def connect(servers, keys, tmp_path, monkeypatch):
    """The user is in one file of KUBECONFIG, and the cluster in another, in another folder."""
    monkeypatch.setenv("no_proxy", "*")

    def connect(user, **cluster):
        usual = {"server": f"127.0.0.1:{servers[0].server_port}/k8s/c-1/", "tls-server-name": "server"}
        cluster = usual | {"certificate-authority": "server.crt"} | cluster
        context = {"contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}], "current-context": "a"}
        (keys / "config").write_text(json.dumps({"clusters": [{"name": "a", "cluster": cluster}], **context}))
        (tmp_path / "config").write_text(json.dumps({"users": [{"name": "a", "user": user}]}))
        monkeypatch.setenv("KUBECONFIG", f"{keys / 'config'}:{tmp_path / 'config'}")
        return Connection(say=print)

    return connect


@pytest.fixture
def plugin(tmp_path):
    """It gives these answers in turn, and fails when it has none left."""

    def write(*answers):
        (tmp_path / "answers").write_text("".join(json.dumps({"status": each}) + "\n" for each in answers))
        (tmp_path / "plugin").write_text(
            '#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" > "$1.asked"; echo "Open this link." >&2\n'
            'head -n 1 "$1" | grep . && tail -n +2 "$1" > "$1.rest" && mv "$1.rest" "$1"'
        )
        (tmp_path / "plugin").chmod(0o755)
        fields = {"command": "./plugin", "args": [str(tmp_path / "answers")], "env": None, "provideClusterInfo": True}
        return {"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", **fields}}

    return write


def list_and_execute(connection):
    connection.find(JOBS)
    with pytest.raises(kt.ClusterError, match="status 400"):
        connection.execute("pod", "true")


def test_requests_and_websockets_impersonate_and_log_in_to_the_kubeconfigs_proxy(connect, servers):
    api, proxy = servers
    user = {"token": "a", "as": "ann", "as-uid": "7", "as-groups": ["a,b", "équipe"], "as-user-extra": {"a/b": ["1"]}}
    list_and_execute(connect(user, **{"proxy-url": f"http://me:p%40ss@127.0.0.1:{proxy.server_port}"}))
    assert [each.headers["Proxy-Authorization"] for each in proxy.seen] == ["Basic bWU6cEBzcw=="] * 2
    assert [each.path[:12] for each in api.seen] == ["/k8s/c-1/api"] * 2
    for each in api.seen:
        sent = [f"{key[12:]}={value}".encode("latin-1").decode() for key, value in each.headers.items() if "Imp" in key]
        assert sent == ["User=ann", "Uid=7", "Group=a,b", "Group=équipe", "Extra-a%2Fb=1"]


def test_only_another_machine_is_reached_through_the_environments_proxy(connect, servers, monkeypatch):
    api, proxy = servers
    monkeypatch.setenv("https_proxy", f"127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("no_proxy", "other.test")
    list_and_execute(connect({}))
    list_and_execute(connect({}, server=f"https://api.test:{api.server_port}"))
    assert [each.path for each in proxy.seen] == [f"api.test:{api.server_port}"] * 2


def test_a_server_is_verified_unless_the_kubeconfig_says_otherwise(connect):
    with pytest.raises(kt.UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
        connect({}, **{"certificate-authority": ""}).execute("pod", "true")
    list_and_execute(connect({}, **{"certificate-authority": "", "insecure-skip-tls-verify": True}))


def test_a_plugin_is_asked_again_only_when_its_answer_has_expired_or_is_refused(connect, plugin, servers, keys):
    def certificate(name):
        files = {"clientCertificateData": f"{name}.crt", "clientKeyData": f"{name}.key"}
        return {"token": "", "expirationTimestamp": PAST} | {key: (keys / at).read_text() for key, at in files.items()}

    soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 200))
    revoked, last = {"token": "revoked", "expirationTimestamp": FUTURE}, {"token": "b", "expirationTimestamp": soon}
    connection = connect(plugin(certificate("ann"), certificate("bob"), revoked, last))
    for _ in range(2):
        list_and_execute(connection)
    seen = [each.user or each.headers["Authorization"] for each in servers[0].seen]
    assert seen == ["ann", "bob", "Bearer revoked", "Bearer b", "Bearer b"]


def test_a_plugin_that_fails_is_heard_and_nothing_is_sent_without_it(connect, plugin, servers, tmp_path, keys, capfd):
    with pytest.raises(kt.ForbiddenError, match=r'log in as "a": the plugin \./plugin ended with code 1'):
        connect(plugin()).find(JOBS)
    assert (servers[0].seen, capfd.readouterr().err) == ([], "Open this link.\n")
    cluster = json.loads((tmp_path / "answers.asked").read_text())["spec"]["cluster"]
    assert base64.b64decode(cluster["certificate-authority-data"]) == (keys / "server.crt").read_bytes()


def test_a_tokens_file_is_read_again_and_never_quoted(connect, servers, tmp_path):
    (tmp_path / "token").write_text("revoked\n")
    connection = connect({"tokenFile": "token"})
    with pytest.raises(kt.ForbiddenError, match="Log in"):
        connection.find(JOBS)
    (tmp_path / "token").write_text("new\n")
    connection.find(JOBS)
    assert servers[0].seen[-1].headers["Authorization"] == "Bearer new"
    with pytest.raises(kt.UnreachableError, match=r"configuration: the token has a line break[a-z ]*\.$"):
        connect({"token": "sec\nret"}).find(JOBS)


def test_an_oidc_token_is_renewed_at_an_issuer_that_is_verified_and_is_written_back(connect, servers, keys, tmp_path):
    config = {"idp-issuer-url": servers[0].url, "client-id": "a", "id-token": jwt(-1), "refresh-token": "r"}
    user = {"auth-provider": {"name": "oidc", "config": config}}
    with pytest.raises(kt.ForbiddenError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(user).find(JOBS)
    config["idp-certificate-authority"] = str(keys / "server.crt")
    list_and_execute(connect(user))
    saved = yaml.safe_load((tmp_path / "config").read_text())["users"][0]["user"]["auth-provider"]["config"]
    assert (saved["refresh-token"], saved["id-token"] != config["id-token"]) == ("r+", True)
    assert {each.headers["Authorization"] for each in servers[0].seen} == {f"Bearer {saved['id-token']}"}
