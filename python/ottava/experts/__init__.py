"""Mixtures of experts in FP8."""

from ottava.experts.layers import Experts, GroupedLinear

__all__ = ["Experts", "GroupedLinear"]
