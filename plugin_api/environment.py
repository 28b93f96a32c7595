"""Settings from environment variables."""

import os

from lanewise.plugin_api.errors import InvalidArgumentError


def environment_count(name: str, default: int) -> int:
    """Read a whole number, 0 or more."""
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal():
        raise InvalidArgumentError(f"{name} must be a whole number, 0 or more; got {text!r}")
    return int(text)
