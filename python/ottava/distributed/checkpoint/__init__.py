"""Folder checkpoints, which load onto any number of ranks."""
