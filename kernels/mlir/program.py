"""A StableHLO module, and running it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import lanewise as lw
from lanewise.kernels.mlir.functions import module_text
from lanewise.plugin_api import Executable, Graph
from lanewise.plugin_api.errors import UnavailableError, UnimplementedError


class StableHloProgram(Executable):
    """`text` is the module. Its `main` takes the arguments, and then the captured tensors."""

    def __init__(self, graph: Graph) -> None:
        self.text = module_text(graph)
        self._name = graph.name
        self._elsewhere = [device for device in graph.devices if device.platform != "cpu"]

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__

    def run(self, inputs: Sequence[lw.Tensor]) -> Sequence[lw.Tensor]:
        if self._elsewhere:
            raise UnimplementedError(
                f"the mlir engine runs {self._name} on cpu only, and it uses {self._elsewhere[0]}; "
                "take the text from its graph(), or use the engine 'graph'"
            )
        jax, device, executable = self._compiled
        with jax.enable_x64(True):
            results = executable.execute([jax.device_put(x.numpy(), device) for x in inputs])
            # Copied, because JAX's arrays are read-only.
            return [lw.asarray(np.array(result), device="cpu") for result in results]

    @functools.cached_property
    def _compiled(self) -> tuple[Any, Any, Any]:
        try:
            import jax
            from jax.extend import backend
        except ImportError as error:
            raise UnavailableError(
                f"running StableHLO needs JAX ({error}); install lanewise with its 'mlir' extra"
            ) from None
        device, options = jax.devices("cpu")[0], backend.get_compile_options(1, 1)
        return jax, device, device.client.compile_and_load(self.text, [device], options)
