"""Importing the libraries that results are compared with."""

import os
import sys

import pytest


def import_transformers():
    pytest.importorskip("torch")
    # It would take this checkout's folder for Hugging Face's package of that name.
    sys.modules["kernels"] = None
    os.environ["USE_HUB_KERNELS"] = "0"
    return pytest.importorskip("transformers")
