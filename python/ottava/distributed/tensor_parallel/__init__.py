"""Tensor and sequence parallelism, with FP8 on the wire."""
