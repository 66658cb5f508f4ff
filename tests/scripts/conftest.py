import pytest

from kubetrain.scripts.attaching import Attachment


@pytest.fixture(autouse=True)
def restart(monkeypatch):
    """Makes the next session the first of its script, as it is in a new process."""

    def restart():
        monkeypatch.setattr(Attachment, "_finished", {})

    restart()
    return restart
