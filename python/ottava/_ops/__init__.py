"""The C++ operators, and their results' shapes for torch.compile and the meta device.

Each module of shapes belongs to the file of operators with its name in src/torch.
"""

from ottava._ops import (  # noqa: F401 (these only register)
    cache,
    fused,
    grouped,
    linear,
    optim,
    packed,
    parallel,
    rope,
    routing,
    scaled_fp16,
    shard,
    tensor,
)
