"""Libraries that are not part of the base install."""

import importlib
from typing import Any

from flcore.errors import UsageError


def optional(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{purpose} needs {error.name}. In flcore's folder, run: pip install '.[{extra}]'"
        ) from None
