"""`convert` and `summary`."""

# Version 0.1.0's pickles of converted layers name `_blank_layer` here.
from ottava.conversion.layers import _blank_layer  # noqa: F401
from ottava.conversion.model import convert
from ottava.conversion.summaries import summary

__all__ = ["convert", "summary"]
