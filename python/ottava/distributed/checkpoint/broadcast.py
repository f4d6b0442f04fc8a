"""Makes PyTorch's `broadcast_from_rank0` send the histories of delayed scaling too.

It keeps only parameters and buffers. A history cannot be a buffer, since DDP would overwrite it and
a checkpoint may lack it, and PyTorch offers no hook here.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch.distributed as dist

from ottava._torch.patches import wrap_broadcast
from ottava.nn.layer import STATE_KEY


def adapt(state_dict: ModuleType) -> None:
    wrap_broadcast(state_dict, _with_histories)


def _with_histories(broadcast: Callable[..., None]) -> Callable[..., None]:
    @wraps(broadcast)
    def send(
        full: dict[str, Any], local: dict[str, object], *args: object, **kwargs: object
    ) -> None:
        broadcast(full, local, *args, **kwargs)
        sent = [{key: value.cpu() for key, value in full.items() if key.endswith(STATE_KEY)}]
        dist.broadcast_object_list(sent, src=0)
        local.update(sent[0])

    return send
