"""Google Cloud Storage, on gcsfs."""

from lanewise.filesystems.gcs.system import GcsFileSystem

__all__ = ["GcsFileSystem"]
