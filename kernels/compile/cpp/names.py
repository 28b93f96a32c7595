"""The name that a kernel has in C++."""

import ctypes
import re

# With -rdc, a static kernel's symbol starts with this and then with its file's name.
_STATIC_PREFIX = re.compile(r"__nv_static_(\d+)_")
# The compiler puts static device functions into a namespace that it names after their file.
_INTERNAL_NAMESPACE = re.compile(r"\b_INTERNAL_[0-9a-f]{8}_\w+::")


def demangled(symbol: str) -> str:
    """Return a kernel's name with its namespace and template arguments, such as `fill<float>`."""
    # Joining modules gives a private symbol this suffix.
    symbol = re.sub(r"_\d+_linked$", "", symbol)
    if static := _STATIC_PREFIX.match(symbol):
        symbol = symbol[static.end() + int(static[1]) + 1 :]
    if (text := full_name(symbol)) == symbol:
        return symbol
    text = _INTERNAL_NAMESPACE.sub("", text.removeprefix("void "))
    depth = 0
    for index in reversed(range(len(text))):
        depth += {")": 1, "(": -1}.get(text[index], 0)
        if not depth:
            return text[:index] if text[index] == "(" else text
    return text


def full_name(symbol: str) -> str:
    """Return all that a mangled symbol says, with a function's parameter types."""
    if not symbol.startswith("_Z"):
        return symbol
    # NumPy's binary modules need this library too.
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.POINTER(ctypes.c_char)
    if not (result := demangle(symbol.encode(), None, None, None)):
        return symbol
    text = ctypes.string_at(result).decode()
    ctypes.CDLL(None).free(result)
    return text
