"""Chooses the cluster, the user and the namespace, as kubectl does."""

import os
from pathlib import Path
from typing import Any

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, load_incluster_config, load_kube_config

from kubetrain.api.errors import did_you_mean
from kubetrain.api.profiles import as_map, as_maps
from kubetrain.client.errors import UnreachableError

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def load_configuration(kubeconfig: str | None, context: str | None) -> tuple[Configuration, str]:
    """Also gives the default namespace. Both are read once, so `kubectl config use-context` redirects nothing."""
    try:
        return _load(kubeconfig, context)
    except (ConfigException, OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        raise UnreachableError(f"cannot read the cluster's configuration: {error}") from None


def _load(kubeconfig: str | None, context: str | None) -> tuple[Configuration, str]:
    configuration, files = Configuration(), _read_files(kubeconfig)
    # The first file that names a context decides. Left to itself, the library would take the last.
    context = context or next(filter(None, (each.get("current-context") for each in files.values())), None)
    if not context and "KUBERNETES_SERVICE_HOST" in os.environ:
        load_incluster_config(client_configuration=configuration)
        return configuration, _POD_NAMESPACE.read_text().strip()
    if not context:
        raise UnreachableError(
            "no cluster is configured. Set KUBECONFIG, or pass --kubeconfig or --context. "
            "`kubetrain run` works with no cluster."
        )
    contexts = _entries(files, "context")
    if context not in contexts:
        raise UnreachableError(f'the kubeconfig has no context "{context}".{did_you_mean(context, contexts)}')
    if "as" in _entries(files, "user").get(contexts[context].get("user", ""), {}):
        # The library would pass over it, and act with all the rights of whoever impersonates.
        raise UnreachableError(f'the context "{context}" impersonates a user with `as`, which kubetrain cannot do.')
    load_kube_config(os.pathsep.join(files), context, client_configuration=configuration)
    return configuration, str(contexts[context].get("namespace") or "default")


def _read_files(kubeconfig: str | None) -> dict[str, dict[str, Any]]:
    """A file that was named must be there. Of those in KUBECONFIG, any may be missing or empty."""
    usual = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = [Path(each).expanduser() for each in ([kubeconfig] if kubeconfig else usual) if each]
    read = {str(path): as_map(yaml.safe_load(path.read_bytes())) for path in paths if kubeconfig or path.exists()}
    return {path: content for path, content in read.items() if content}


def _entries(files: dict[str, dict[str, Any]], kind: str) -> dict[str, dict[str, Any]]:
    """By name. The first file that has a name decides."""
    listed = [entry for content in files.values() for entry in as_maps(content.get(f"{kind}s"))]
    return {str(entry.get("name")): as_map(entry.get(kind)) for entry in reversed(listed)}
