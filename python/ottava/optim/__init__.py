"""AdamW with 8-bit moments and scaled fp16 gradients."""

from ottava.optim.adamw import AdamW
from ottava.optim.gradient import ScaledGradient
from ottava.optim.options import STATES

__all__ = ["STATES", "AdamW", "ScaledGradient"]
