"""The derivatives of the built-in operations. One that is not here uses its decomposition."""

from lanewise.autodiff.derivative import Derivative
from lanewise.autodiff.rules import elementwise, movement, nn, reductions

BUILT_IN: dict[str, Derivative | None] = {
    **elementwise.RULES,
    **movement.RULES,
    **reductions.RULES,
    **nn.RULES,
}
"""By the operation's name. None is for results that count as constants."""
