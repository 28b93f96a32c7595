"""The FILE of `lanewise compare` and `lanewise explain`, with its inputs."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import lanewise as lw
from lanewise.checkpoints.stored import listed
from lanewise.cli.input_files import find_arrays
from lanewise.plugin_api import dtypes
from lanewise.plugin_api.errors import ArgumentTypeError, InvalidArgumentError

InputFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="Instead of inputs(): a path or URI of .npy, .npz or .safetensors, or file:key.",
    ),
]


@dataclass(frozen=True)
class Job:
    """What to run. `values` are NumPy arrays, or numbers that are passed on as they are."""

    main: Callable[..., Any]
    reference: Callable[..., Any] | None
    labels: list[str]
    values: list[Any]


def load_job(file: Path, input_files: Sequence[str]) -> Job:
    """Run the file as a module, and gather the inputs of its `main`."""
    # As for a script, the modules beside it can be imported.
    sys.path.insert(0, str(file.resolve().parent))
    module = lw.load_library(file).module
    main, inputs, reference = (getattr(module, x, None) for x in ("main", "inputs", "reference"))
    if not callable(main):
        raise InvalidArgumentError(f"{file} must define a function main(*tensors)")
    if reference is not None and not callable(reference):
        raise InvalidArgumentError(f"in {file}, reference must be a function of NumPy arrays")
    parameters = list(inspect.signature(main).parameters)
    if input_files:
        stored = [array for name in input_files for array in find_arrays(name, parameters)]
        labels = list(map(str, stored))
        _require_fit(main, labels, "; pick one array of a file with file:key")
        values = [array.read() for array in stored]
    elif callable(inputs):
        made = inputs()
        if isinstance(made, Mapping):
            names = sorted(made, key=parameters.index) if set(made) <= set(parameters) else made
            made = [made[name] for name in names]
        values = list(made) if isinstance(made, list | tuple) else [made]
        labels = [f"inputs()[{position}]" for position in range(len(values))]
        values = list(map(_checked, values, labels))
        _require_fit(main, labels)
    else:
        raise InvalidArgumentError(
            f"{file} defines no function inputs(); add one, or name input files after it"
        )
    if reference is not None:
        _require_fit(reference, labels)
    return Job(main, reference, labels, values)


def _require_fit(function: Callable[..., Any], labels: list[str], remedy: str = "") -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Built-in functions may have none.
        return
    try:
        signature.bind(*labels)
    except TypeError:
        raise InvalidArgumentError(
            f"{getattr(function, '__name__', 'main')}{signature} cannot take {len(labels)} "
            f"inputs ({listed(labels)}){remedy}"
        ) from None


def _checked(value: Any, label: str) -> Any:
    if isinstance(value, int | float | complex | np.number | np.bool_):
        return value
    if isinstance(value, np.ndarray) and value.dtype.newbyteorder("=") in dtypes.ALL:
        return np.require(value, dtypes.as_dtype(value.dtype), ["C", "A", "E"])
    found = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise ArgumentTypeError(f"{label} must be a NumPy array of numbers, or a number; got {found}")
