"""Layers that run together, with one cast of their input and less saved for backward."""

from ottava.fused.blocks import fuse, fusion_notes, unfuse
from ottava.fused.modules import GatedMLP, Projections, RMSNorm

__all__ = ["GatedMLP", "Projections", "RMSNorm", "fuse", "fusion_notes", "unfuse"]
