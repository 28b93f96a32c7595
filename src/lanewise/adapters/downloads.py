"""Lets the `init` check follow a front end's downloads into the host's code."""

import functools
from collections.abc import Callable
from typing import Any

from lanewise.devices.sim.copies import watched
from lanewise.devices.sim.machine import options


def watching(download: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that returns what it has downloaded."""

    @functools.wraps(download)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        result = download(*arguments, **named)
        # An array that the caller gave for the result comes back as itself.
        is_given = any(item is result for item in (*arguments, *named.values()))
        return result if is_given else watched(result)

    return wrapper


def unwatched(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a function of a front end that makes no use of the values that it downloads."""

    @functools.wraps(function)
    def wrapper(array: Any) -> Any:
        if "init" not in options.current.options.checks:
            return function(array)
        with options.checks("no-init"):
            return function(array)

    return wrapper
