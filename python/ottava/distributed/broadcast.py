"""Makes PyTorch's `broadcast_from_rank0` send the histories of delayed scaling too.

It keeps only parameters and buffers. A history cannot be a buffer, since DDP would overwrite it and
a checkpoint may lack it, and PyTorch offers no hook here.
"""

from functools import wraps
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import state_dict

from ottava.layer import STATE_KEY

_broadcast = state_dict._broadcast_state_dict  # type: ignore[attr-defined]


@wraps(_broadcast)
def _with_histories(full: dict[str, Any], local: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    _broadcast(full, local, *args, **kwargs)
    sent = [{key: value.cpu() for key, value in full.items() if key.endswith(STATE_KEY)}]
    dist.broadcast_object_list(sent, src=0)
    local.update(sent[0])


state_dict._broadcast_state_dict = _with_histories  # type: ignore[attr-defined, assignment]
