"""The one door to the cluster. It goes through kubectl, so every login plugin and proxy that works there works here."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.names import GROUP, PLURAL

Object = dict[str, Any]
JOBS = f"{PLURAL}.{GROUP}"

_NOISE = re.compile(r"^[EWI]\d{4} \d\d:.*\n?", re.MULTILINE)  # The client's own log, which repeats its last line.
_ADVICE = {
    f'resource type "{PLURAL}"|no matches for kind "TrainingJob"': "kubetrain is not installed on this cluster.",
    r"is forbidden: User .* cannot": "Choose a namespace of yours with -n, or ask for the role `edit` in this one.",
    r"\(Unauthorized\)|must be logged in": "Log in to the cluster again.",
}


class ClusterError(Exception):
    """The cluster refused, or could not be reached."""

    @property
    def will_not_pass(self) -> bool:
        return re.search(r"\((Forbidden|Unauthorized|NotFound)\)", str(self)) is not None


def _error(printed: bytes, code: int) -> ClusterError:
    text = _NOISE.sub("", printed.decode(errors="replace")).strip() or f"kubectl exited with code {code}."
    return ClusterError("\n".join([text, *(advice for sign, advice in _ADVICE.items() if re.search(sign, text))]))


class Kubectl:
    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        program = shutil.which("kubectl")
        if program is None:
            raise ClusterError("this command needs kubectl on the PATH. `kubetrain run` works with no cluster.")
        if namespace is not None and not re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", namespace):
            raise MisconfigurationException(f"{namespace!r} is not the name of a namespace.")
        self._command = [program, *([f"--kubeconfig={kubeconfig}"] if kubeconfig else [])]
        chosen = {"kubeconfig": kubeconfig, "context": context, "namespace": namespace}
        self.flags = [f"--{name}={value}" for name, value in chosen.items() if value]
        """What the user must repeat to reach the same place with another command."""
        # Pinned, so that `kubectl config use-context` in another terminal does not redirect a command that runs long.
        self._command += self._pinned(context, namespace)

    def _pinned(self, context: str | None, namespace: str | None) -> list[str]:
        try:
            view = self.run("config", "view", "--minify", "--output=json", *([f"--context={context}"] * bool(context)))
        except ClusterError as error:
            if "current-context must exist" not in str(error):
                raise
            if "KUBERNETES_SERVICE_HOST" in os.environ:  # In a pod, kubectl uses its service account.
                return [f"--namespace={namespace}"] if namespace else []
            raise ClusterError(
                "no cluster is configured. Set KUBECONFIG, or pass --kubeconfig or --context. "
                "`kubetrain run` works with no cluster."
            ) from None
        (current,) = json.loads(view)["contexts"]
        namespace = namespace or current["context"].get("namespace") or "default"
        return [f"--context={current['name']}", f"--namespace={namespace}"]

    def run(self, *arguments: str, given: bytes | None = None) -> bytes:
        done = subprocess.run([*self._command, *arguments], input=given, capture_output=True)
        if done.returncode:
            raise _error(done.stderr, done.returncode)
        for line in done.stderr.decode(errors="replace").splitlines():
            if line.startswith("Warning:") and not any(each.startswith("--dry-run") for each in arguments):
                print(line, file=sys.stderr)
        return done.stdout

    def get(self, kind: str, name: str) -> Object | None:
        found: Object | None = json.loads(self.run("get", f"{kind}/{name}", "--ignore-not-found", "-ojson") or "null")
        return found

    def find(self, kind: str, *options: str) -> list[Object]:
        items: list[Object] = json.loads(self.run("get", kind, *options, "-ojson"))["items"]
        return items

    def get_if_allowed(self, kind: str, name: str) -> Object | None:
        found = self.find_if_allowed(kind, f"--field-selector=metadata.name={name}")
        return found[0] if found else None

    def find_if_allowed(self, kind: str, *options: str) -> list[Object] | None:
        """None if the user may not list them. The role `edit` sees nothing outside its namespace."""
        try:
            return self.find(kind, *options)
        except ClusterError as error:
            if not error.will_not_pass:
                raise
            return None

    def send(self, verb: str, body: Object, *options: str) -> Object:
        """`create` or `apply`. Returns the object as the server has it."""
        answer: Object = json.loads(self.run(verb, "--filename=-", "-ojson", *options, given=json.dumps(body).encode()))
        return answer

    def delete(self, kind: str, name: str, *options: str) -> None:
        self.run("delete", f"{kind}/{name}", "--ignore-not-found", *options)

    def open(self, *arguments: str) -> "Stream":
        return Stream([*self._command, *arguments])


class Stream:
    """A kubectl whose output is read as it comes."""

    def __init__(self, command: list[str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `reading`)
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=self._errors)

    @contextlib.contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        """kubectl ends with the block."""
        assert self._process.stdout is not None
        with self._errors, self._process:
            try:
                yield self._process.stdout
            finally:
                self.stop()

    def check(self) -> None:
        """At the end of the output: raises unless it was whole."""
        if code := self._process.wait():
            raise _error(self.said()[:8192], code)

    def said(self) -> bytes:
        """After `check`: all of its standard error."""
        self._errors.seek(0)
        return self._errors.read()

    def stop(self) -> None:
        self._process.kill()
