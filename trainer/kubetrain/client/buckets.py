"""Reaches an object store with this machine's credentials and endpoint. Those of a job stay in the cluster."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kubetrain.api.errors import MisconfigurationException
from kubetrain.client.errors import ClusterError


@contextlib.contextmanager
def bucket_of(location: str) -> Iterator[tuple[Any, str]]:
    """Gives fsspec's file system, and the location's path in it."""
    import fsspec

    scheme, _, path = location.rstrip("/").partition("://")
    try:
        yield fsspec.filesystem(scheme, skip_instance_cache=True), path
    except ImportError as error:
        advice = " Install kubetrain's extra `s3`." if scheme == "s3" else ""
        raise MisconfigurationException(f"{location} needs a package that is not installed: {error}.{advice}") from None
    except Exception as error:  # Each store's client has errors of its own.
        usual = " (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL)" if scheme == "s3" else ""
        raise ClusterError(
            f"{location}: {type(error).__name__}: {error}\n"
            f"This uses the credentials of this shell{usual}, not the job's."
        ) from None
