"""The `Registry` that plugins' `register` functions receive."""

from typing import Any

from lanewise.core.op import add_formula_kernel, get_op
from lanewise.core.platforms import register_platform
from lanewise.plugin_api import Platform
from lanewise.plugin_api.version import check_api_version


class PluginRegistry:
    """See `lanewise.plugin_api.Registry`."""

    def require_api(self, version: tuple[int, int]) -> None:
        check_api_version(version, "the plugin")

    def add_platform(self, platform: Platform) -> None:
        register_platform(platform)

    def add_kernel(self, op: str, target: str, kernel: Any, /, **options: Any) -> None:
        get_op(op).kernel(target, **options)(kernel)

    def add_formula_kernel(self, target: str, kernel: Any, /, *, contiguous: bool = False) -> None:
        add_formula_kernel(target, kernel, contiguous)
