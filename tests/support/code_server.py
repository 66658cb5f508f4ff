"""A git server and a folder of wheels, both behind a password."""

import base64
import contextlib
import os
import subprocess
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

USER, PASSWORD = "reader", "open-sesame-4711"


class Handler(SimpleHTTPRequestHandler):
    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def do_GET(self):
        offered = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if offered != f"{USER}:{PASSWORD}":
            body = f"no user {offered}".encode()  # As a careless server would. Git shows this text.
            self.answer(401, ['WWW-Authenticate: Basic realm="code"', "Content-Type: text/plain"], body)
        elif self.path.startswith("/code/"):
            self.run_git()
        else:
            super().do_GET()

    do_POST = do_GET

    def run_git(self):
        path, _, query = self.path.partition("?")
        request = {"REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query}
        request |= {"CONTENT_TYPE": self.headers.get("Content-Type", "")}
        if self.server.speaks_version_2:
            request["GIT_PROTOCOL"] = self.headers.get("Git-Protocol", "")
        served = {"GIT_PROJECT_ROOT": self.directory, "GIT_HTTP_EXPORT_ALL": "1", "PATH": os.environ["PATH"]}
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        done = subprocess.run(["git", "http-backend"], input=sent, env=request | served, capture_output=True)
        headers, _, body = done.stdout.partition(b"\r\n\r\n")
        self.answer(200, headers.decode().splitlines(), body)

    def answer(self, status, headers, body):
        self.send_response(status)
        for header in [*headers, f"Content-Length: {len(body)}"]:
            self.send_header(*header.split(": ", 1))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class CodeServer(ThreadingHTTPServer):
    speaks_version_2 = True

    def __init__(self, host, folder):
        super().__init__((host, 0), Handler)
        self.folder, self.address = folder, f"{host}:{self.server_port}"
        self.repository = f"http://{self.address}/code"
        (folder / "code").mkdir(parents=True)
        (folder / "wheels").mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.run(command, cwd=self.folder / "code", check=True, capture_output=True, text=True).stdout

    def commit(self, files):
        for name, text in files.items():
            (self.folder / "code" / name).write_text(text)
        self.git("add", ".")
        self.git("commit", "--message=change")
        return self.git("rev-parse", "HEAD").strip()

    def add_wheel(self, name, code, version="1.0", needs="torch"):
        about = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(self.folder / f"wheels/{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", code)
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Dist: {needs}\n"
            wheel.writestr(f"{about}/METADATA", metadata)
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")

    def pip_options(self):
        """For `spec.pip`, with the password in the variable TOKEN."""
        host = self.server_address[0]
        return ["--no-index", f"--trusted-host {host}", f"--find-links http://{USER}:${{TOKEN}}@{self.address}/wheels/"]


@contextlib.contextmanager
def serving_code(host, folder):
    with CodeServer(host, folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
