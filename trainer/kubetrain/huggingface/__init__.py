"""Hugging Face's models and its Trainer. These three names are public, and each loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kubetrain.huggingface.callback import ReportCallback as ReportCallback
    from kubetrain.huggingface.fine_tune import FineTune as FineTune
    from kubetrain.huggingface.loading import pretrained as pretrained
else:
    _HOMES = {"FineTune": "fine_tune", "ReportCallback": "callback", "pretrained": "loading"}
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
