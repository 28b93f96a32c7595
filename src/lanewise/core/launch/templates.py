"""`lw.RawTemplate`: a C++ kernel template, instantiated by dtypes and constants."""

import math
import numbers
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from lanewise.core.launch.raw import RawKernel, calling_files
from lanewise.plugin_api.dtypes import as_dtype
from lanewise.plugin_api.errors import ArgumentTypeError, InvalidArgumentError

_CPP_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "complex<float>",
    "complex128": "complex<double>",
}
_HEADERS = {
    "__half": "cuda_fp16.h",
    "__nv_bfloat16": "cuda_bf16.h",
    "complex<float>": "cupy/complex.cuh",
    "complex<double>": "cupy/complex.cuh",
}


class RawTemplate:
    """A CUDA C++ kernel with template parameters or macros. The arguments are `RawKernel`'s.

    `template(x.dtype, 256, TILE=16)` returns the `RawKernel` of `name<float, 256>`, with the macro
    `TILE` defined. The header of a 16-bit or a complex dtype is included.
    """

    def __init__(
        self,
        code: str | os.PathLike[str],
        name: str,
        options: Sequence[str] = (),
        *,
        enable_cooperative_groups: bool = False,
        allow_strided: bool = False,
    ) -> None:
        self._keywords: dict[str, Any] = {
            "enable_cooperative_groups": enable_cooperative_groups,
            "allow_strided": allow_strided,
        }
        # Made now, so that a missing file or a wrong argument is an error on this line.
        self.options = RawKernel(code, name, options, **self._keywords).options
        self.name = name
        self._code = code if isinstance(code, str) else Path(code).absolute()
        self._callers = calling_files()
        self._instances: dict[Hashable, RawKernel] = {}

    def __repr__(self) -> str:
        return f"<RawTemplate {self.name}>"

    def __call__(self, *arguments: Any, **macros: Any) -> RawKernel:
        """Return an instance, compiled at first use. Each value is a dtype, a bool or a number."""
        values = (*arguments, *macros.values())
        key = (*macros, *map(type, values), *values)
        try:
            return self._instances[key]
        except (KeyError, TypeError):
            instance = self._instantiate(arguments, macros)
        return self._instances.setdefault(key, instance)

    def __getitem__(self, configuration: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"{self.name} is a template; choose an instance first: template(x.dtype)[grid, block]"
        )

    def _instantiate(self, arguments: Sequence[Any], macros: dict[str, Any]) -> RawKernel:
        for name in macros:
            if not (name.isidentifier() and name.isascii()):
                raise InvalidArgumentError(f"{self.name}: {name!r} cannot be the name of a macro")
        listed = list(map(self._spelling, arguments))
        defined = {name: self._spelling(value) for name, value in macros.items()}
        headers = {_HEADERS[text] for text in (*listed, *defined.values()) if text in _HEADERS}
        options = [f"--pre-include={header}" for header in sorted(headers)]
        options += [f"-D{name}={text}" for name, text in defined.items()]
        name = f"{self.name}<{', '.join(listed)}>" if listed else self.name
        kernel = RawKernel(self._code, name, (*self.options, *options), **self._keywords)
        kernel._module._callers = self._callers
        return kernel

    def _spelling(self, value: Any) -> str:
        if isinstance(value, bool | np.bool_):
            return "true" if value else "false"
        if isinstance(value, numbers.Integral):
            return str(int(value))
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return repr(float(value)) + "f" * isinstance(value, np.float32)
        if isinstance(value, np.dtype | type | str):
            return _CPP_TYPES[as_dtype(value).name]
        raise ArgumentTypeError(
            f"{self.name}: a template takes dtypes, such as x.dtype, bools and finite numbers; "
            f"got {value if isinstance(value, float) else type(value).__name__}"
        )
