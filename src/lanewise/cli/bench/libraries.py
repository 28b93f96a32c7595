"""lanewise and its peers behind one interface, each with its best settings."""

import ctypes
import functools
import importlib.util
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lanewise as lw

PEERS = ("numpy", "torch", "jax", "cupy")

_EPS = 1e-5
# From malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8

_Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Library:
    """`wait` blocks until a result is ready. `compile` prepares any case, `fuse` a fused one."""

    name: str
    version: str
    xp: Any
    upload: Callable[[NDArray[Any]], Any]
    download: Callable[[Any], NDArray[Any]] = np.asarray
    wait: Callable[[Any], object] = lambda result: None
    compile: _Compiler = lambda function: function
    fuse: _Compiler = lambda function: function


class Namespace:
    """A module, with some members added or replaced."""

    def __init__(self, module: Any, **members: Any) -> None:
        self._module = module
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def ours(device: lw.Device) -> Library:
    """Return lanewise on a device."""
    xp = Namespace(lw, contiguous=lw.Tensor.contiguous)
    upload = functools.partial(lw.asarray, device=device)
    return Library(
        "lanewise",
        lw.__version__,
        xp,
        upload,
        wait=lambda _: device.synchronize(),
        fuse=lw.function,
    )


def peers(device: lw.Device, names: tuple[str, ...] = PEERS) -> list[Library]:
    """Return those that are installed and run on the same hardware: the card, or else the host."""
    # lanewise pools memory. Without these, the peers would pay page faults for every output.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for option, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1), (_ARENA_MAX, 1)):
        ctypes.CDLL(None).mallopt(option, value)
    # Otherwise JAX takes most of the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    card = device.ordinal if device.platform == "cuda" else None
    makers = {"numpy": _numpy, "torch": _torch, "jax": _jax, "cupy": _cupy}
    found = [makers[name](card) for name in names if importlib.util.find_spec(name)]
    return [library for library in found if library]


def _by_formulas(xp: Any, erf: Callable[[Any], Any] | None) -> SimpleNamespace:
    """Return `nn` for a library that has none, as its users would write it."""

    def softmax(x: Any, axis: int) -> Any:
        powers = x - x.max(axis, keepdims=True)
        xp.exp(powers, out=powers)
        powers /= powers.sum(axis, keepdims=True)
        return powers

    def log_softmax(x: Any, axis: int) -> Any:
        shifted = x - x.max(axis, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))

    def rms_norm(x: Any, weight: Any) -> Any:
        return x * (1 / xp.sqrt((x * x).mean(-1, keepdims=True) + _EPS)) * weight

    def gelu(x: Any, approximate: str = "none") -> Any:
        if approximate == "tanh":
            return x / 2 * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        if erf is None:
            raise NotImplementedError
        return x / 2 * (1 + erf(x * math.sqrt(0.5)))

    return SimpleNamespace(
        softmax=softmax,
        log_softmax=log_softmax,
        rms_norm=rms_norm,
        layer_norm=lambda x, w, b: rms_norm(x - x.mean(-1, keepdims=True), w) + b,
        gelu=gelu,
    )


def _numpy(card: int | None) -> Library | None:
    if card is not None:
        return None
    erf = (
        importlib.import_module("scipy.special").erf if importlib.util.find_spec("scipy") else None
    )
    xp = Namespace(np, nn=_by_formulas(np, erf), contiguous=np.ascontiguousarray)
    return Library("numpy", np.__version__, xp, np.asarray)


def _cupy(card: int | None) -> Library | None:
    if card is None:
        return None
    cupy, special = map(importlib.import_module, ("cupy", "cupyx.scipy.special"))
    device = cupy.cuda.Device(card)
    device.use()
    xp = Namespace(cupy, nn=_by_formulas(cupy, special.erf), contiguous=cupy.ascontiguousarray)
    return Library(
        "cupy", cupy.__version__, xp, cupy.asarray, cupy.asnumpy, lambda _: device.synchronize()
    )


def _torch(card: int | None) -> Library | None:
    torch = importlib.import_module("torch")
    if card is not None and not torch.cuda.is_available():
        return None
    functional = torch.nn.functional
    nn = Namespace(
        functional,
        layer_norm=lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        rms_norm=lambda x, weight: functional.rms_norm(x, weight.shape, weight, _EPS),
    )
    var = functools.partial(torch.var, correction=0)
    xp = Namespace(
        torch, nn=nn, min=torch.amin, max=torch.amax, var=var, contiguous=torch.Tensor.contiguous
    )
    return Library(
        "torch",
        torch.__version__,
        xp,
        lambda array: torch.asarray(array, device="cpu" if card is None else f"cuda:{card}"),
        lambda result: result.cpu().numpy(),
        lambda _: card is None or torch.cuda.synchronize(card),
        fuse=functools.partial(_torch_compile, torch),
    )


def _torch_compile(torch: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    def call(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            # It needs a C++ compiler, or Triton.
            raise NotImplementedError from error

    return call


def _jax(card: int | None) -> Library | None:
    jax = importlib.import_module("jax")
    try:
        device = jax.devices("cpu" if card is None else "cuda")[card or 0]
    except RuntimeError:
        return None
    # By default it would multiply float32 with fewer digits than the others do.
    jax.config.update("jax_default_matmul_precision", "highest")
    nn = Namespace(
        _by_formulas(jax.numpy, None),
        softmax=jax.nn.softmax,
        log_softmax=jax.nn.log_softmax,
        gelu=lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    )
    xp = Namespace(jax.numpy, nn=nn, contiguous=lambda x: x)
    upload = functools.partial(jax.device_put, device=device)
    return Library(
        "jax",
        jax.__version__,
        xp,
        upload,
        wait=jax.block_until_ready,
        compile=jax.jit,
        fuse=jax.jit,
    )
