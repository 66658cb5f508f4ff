"""What `kt.Client` works out with no cluster. tests/cluster/test_client.py has the rest."""

import json
import os
import socket
import subprocess
import sys

import pytest

import kubetrain as kt
from kubetrain.client.applying import three_way_patch
from kubetrain.client.errors import InvalidObject, KindNotServed, error_from
from kubetrain.client.history import parse_history


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    """Writes one whose cluster is a port of this machine on which nothing listens."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def write(name, **context):
        config = {
            "clusters": [{"name": name, "cluster": {"server": f"http://127.0.0.1:{closed.getsockname()[1]}"}}],
            "users": [{"name": name, "user": {}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, **context}}],
            "current-context": name,
        }
        (tmp_path / name).write_text(json.dumps(config))
        return tmp_path / name

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield write


def test_the_first_kubeconfig_names_the_context_as_it_does_for_kubectl(kubeconfig, tmp_path, monkeypatch):
    files = [tmp_path / "missing", os.devnull, kubeconfig("one", namespace="first"), kubeconfig("two")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, files)))
    clients = kt.Client(), kt.Client(context="two"), kt.Client("mine"), kt.Client(kubeconfig=files[-1])
    assert [client.namespace for client in clients] == ["first", "default", "mine", "default"]
    with pytest.raises(kt.UnreachableError, match=r'no context "onne"\. Did you mean "one"'):
        kt.Client(context="onne")


def test_a_cluster_that_cannot_be_reached_is_named_with_the_cause(kubeconfig, tmp_path):
    with pytest.raises(kt.UnreachableError, match=r"at http://127\.0\.0\.1:\d+: .*Connection refused"):
        kt.Client(kubeconfig=kubeconfig("one")).jobs()
    with pytest.raises(kt.UnreachableError, match=r"No such file.*missing"):
        kt.Client(kubeconfig=tmp_path / "missing")
    (tmp_path / "torn").write_text("users:\n- token: secret: x")
    with pytest.raises(kt.UnreachableError, match=r"torn:2 is not valid YAML\.$"):
        kt.Client(kubeconfig=tmp_path / "torn")


@pytest.mark.parametrize(
    "labels", [{"a": "b,c"}, {"a!": "b"}, {"a": "=b"}, {"a in (b),c": ""}, {"a": "b\n"}, {"a": 1}, "a=b"], ids=repr
)
def test_text_that_is_no_label_never_reaches_a_selector(kubeconfig, labels):
    client = kt.Client(kubeconfig=kubeconfig("one"))
    for ask in (client.jobs, client.watch):
        with pytest.raises(kt.MisconfigurationException, match="labels: "):
            ask(labels=labels)


@pytest.mark.parametrize(
    ("code", "status", "kind"),
    [
        (401, {"reason": "Unauthorized"}, kt.ForbiddenError),
        (403, {"reason": "Forbidden"}, kt.ForbiddenError),
        (404, {"reason": "NotFound", "details": {"name": "a"}}, kt.NotFoundError),
        (404, {"reason": "NotFound", "details": {}}, KindNotServed),
        (409, {"reason": "AlreadyExists"}, kt.ConflictError),
        (422, {"reason": "Invalid"}, InvalidObject),
        (500, {"reason": "InternalError"}, kt.ClusterError),
    ],
)
def test_an_errors_type_does_not_depend_on_its_words(code, status, kind):
    error = error_from(code, json.dumps(status | {"message": "is forbidden: not found, is invalid"}).encode())
    assert (type(error), error.code, error.reason) == (kind, code, status["reason"])


@pytest.mark.parametrize(
    ("applied", "wanted", "current", "patch"),
    [
        ({"a": 1}, {"a": 1}, {"a": 1, "suspend": True}, {}),
        ({"a": 1}, {"a": 1}, {"a": 2}, {"a": 1}),
        ({"a": {"b": 1, "c": 1}}, {"a": {"b": 1}}, {"a": {"b": 1, "c": 1, "d": 1}}, {"a": {"c": None}}),
        ({"a": None}, {"a": None}, {"a": None}, {}),
        ({}, {"a": None}, {}, {"a": None}),
        ({"a": 1}, {"a": True}, {"a": 1}, {"a": True}),
        ({}, {"a": [1]}, {"a": [1, 2]}, {"a": [1]}),
    ],
)
def test_applying_again_removes_what_the_file_has_lost_and_keeps_what_others_have_set(applied, wanted, current, patch):
    assert three_way_patch(applied, wanted, current) == patch


def test_a_history_leaves_out_lines_that_are_torn():
    log = b'{"iteration": 1, "loss": null}\n\0\0\xff\n7\n{"iteration": 2}\n{"iteration": 3, "lo'
    assert parse_history(log) == [{"iteration": 1, "loss": None}, {"iteration": 2}]


def test_only_a_connection_imports_kubernetes_and_it_imports_no_torch(kubeconfig, tmp_path):
    program = f"""
import sys, kubetrain as kt, kubetrain.cli.cluster.commands
from kubetrain.cli.main import main
assert [main(["init"]), main(["validate", "--no-import"])] == [0, 0] and kt.Client and kt.Job
assert not {{"kubernetes", "urllib3"}} & sys.modules.keys()
kt.Client(kubeconfig={str(kubeconfig("one"))!r})
assert "kubernetes" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
