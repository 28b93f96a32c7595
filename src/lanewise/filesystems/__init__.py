"""The built-in file systems: local files, Google Cloud Storage, and fsspec for the rest."""

from lanewise.filesystems.fsspec_adapter import FsspecFileSystem
from lanewise.filesystems.gcs import GcsFileSystem
from lanewise.filesystems.local import LocalFileSystem
from lanewise.plugin_api import Registry


def register(registry: Registry) -> None:
    """Add the file systems. fsspec and gcsfs are imported at their first use."""
    registry.add_file_system("file", LocalFileSystem)
    registry.add_file_system("gs", GcsFileSystem)
    registry.add_file_system("gcs", GcsFileSystem)
    registry.add_file_system("*", FsspecFileSystem)
