"""The three ways to hold a weight: plain, cached and packed."""

from ottava.weights.modes import MODES, check_mode, hold, mode_of
from ottava.weights.operands import backward_operand, forward_operand
from ottava.weights.tensor import Float8Weight

__all__ = [
    "MODES",
    "Float8Weight",
    "backward_operand",
    "check_mode",
    "forward_operand",
    "hold",
    "mode_of",
]
