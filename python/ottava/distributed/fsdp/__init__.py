"""FSDP2 gathers cached weights in FP8."""
