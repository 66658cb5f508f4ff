import functools

import pytest

from tests.support.language import save_model

pytest.importorskip("peft")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model of that kind, which no test may change."""
    return functools.cache(lambda kind="llama", **options: save_model(tmp_path_factory.mktemp(kind), kind, **options))
