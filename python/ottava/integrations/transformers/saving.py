"""`save_pretrained` names fp32 in the config of a model whose packed weights need it.

The config's dtype is what `from_pretrained` loads in, and the model's own 16 bits would round away
the small updates that packing is there to keep. transformers takes that dtype from the first
parameter, and offers no hook.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ottava._torch.dtensor import local_part


def adapt(modeling_utils: ModuleType) -> None:
    base = modeling_utils.PreTrainedModel
    base.save_pretrained = _naming_packed_dtype(base.save_pretrained)


def _naming_packed_dtype(save: Callable[..., object]) -> Callable[..., object]:
    @wraps(save)
    def save_pretrained(model: Any, *args: object, **kwargs: object) -> object:
        if not any(map(_outgrows_dtype, model.parameters())):
            return save(model, *args, **kwargs)
        dtype, first = model.config.dtype, torch.empty(0, dtype=torch.float32, device=model.device)

        def parameters(recurse: bool = True) -> Iterator[torch.Tensor]:
            return itertools.chain([first], type(model).parameters(model, recurse))

        try:
            vars(model)["parameters"] = parameters
            return save(model, *args, **kwargs)
        finally:
            vars(model).pop("parameters", None)
            model.config.dtype = dtype

    return save_pretrained


def _outgrows_dtype(parameter: nn.Parameter) -> bool:
    store = getattr(local_part(parameter), "store", None)
    return parameter.dtype != torch.float32 and getattr(store, "has_remainder", False)
