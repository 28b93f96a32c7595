"""The contract between lanewise and its plugins. It imports nothing else of lanewise."""

from lanewise.plugin_api import dtypes, errors, shapes
from lanewise.plugin_api.client import Client, Executable, TracingEngine
from lanewise.plugin_api.code import Argument, Dim3, KernelEntry, LaunchConfig, Module, Slot
from lanewise.plugin_api.custom_device import CustomDevice
from lanewise.plugin_api.environment import environment_count
from lanewise.plugin_api.executor import DeviceDescription, HostBytes, LaunchLimits, StreamExecutor
from lanewise.plugin_api.file_system import (
    FileStat,
    FileSystem,
    MemoryRegion,
    RandomAccessFile,
    WritableFile,
)
from lanewise.plugin_api.formula import Formula
from lanewise.plugin_api.graph import Aliases, Graph, Node, Value
from lanewise.plugin_api.kernel import KernelConstruction, KernelContext
from lanewise.plugin_api.memory import DeviceMemory
from lanewise.plugin_api.op_def import OpDef, TensorSpec
from lanewise.plugin_api.optimizer import GraphOptimizer, OptimizerContext, Routine
from lanewise.plugin_api.platform import Platform
from lanewise.plugin_api.recording import RecordedLaunch, Recording
from lanewise.plugin_api.registry import Registry
from lanewise.plugin_api.stream import Event, Stream
from lanewise.plugin_api.version import API_VERSION

__all__ = [
    "API_VERSION",
    "Aliases",
    "Argument",
    "Client",
    "CustomDevice",
    "DeviceDescription",
    "DeviceMemory",
    "Dim3",
    "Event",
    "Executable",
    "FileStat",
    "FileSystem",
    "Formula",
    "Graph",
    "GraphOptimizer",
    "HostBytes",
    "KernelConstruction",
    "KernelContext",
    "KernelEntry",
    "LaunchConfig",
    "LaunchLimits",
    "MemoryRegion",
    "Module",
    "Node",
    "OpDef",
    "OptimizerContext",
    "Platform",
    "RandomAccessFile",
    "RecordedLaunch",
    "Recording",
    "Registry",
    "Routine",
    "Slot",
    "Stream",
    "StreamExecutor",
    "TensorSpec",
    "TracingEngine",
    "Value",
    "WritableFile",
    "dtypes",
    "environment_count",
    "errors",
    "shapes",
]
