"""Checking results and timing them. `lanewise.testing.conformance` tests a whole device."""

from lanewise.testing.closeness import assert_close
from lanewise.testing.gradients import check_gradients
from lanewise.testing.timing import Timing, benchmark

__all__ = ["Timing", "assert_close", "benchmark", "check_gradients"]
