"""What ottava knows of other libraries, told to `convert` and `fuse` when they first run."""

from functools import cache

from ottava.integrations import accelerate, peft
from ottava.integrations.transformers import blocks, layers, parts


@cache
def register() -> None:
    for integration in (accelerate, peft, blocks, layers, parts):
        integration.register()
