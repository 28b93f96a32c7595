"""The built-in ops: their definitions and public functions. Plugins supply the kernels."""

from lanewise.ops import copy_fallbacks, methods

__all__ = ["copy_fallbacks", "methods"]
