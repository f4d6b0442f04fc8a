"""Follows a layer's heirs through saved-tensor hooks, which may hand back a copy."""

from collections.abc import Callable, Iterable
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ottava.checking.owners import Owners


def follow_hooks(checks: Iterable[Owners]) -> None:
    """Replaces the hooks that are in force. The context that set them removes these instead."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    # The compiler takes a GraphModule into its graph, and would compile again for other hooks.
    if hooks is None or isinstance(hooks[0], _Packer | GraphModule):
        return
    packer = _Packer(*hooks, checks)
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(packer, packer.unpack)


class _Packer:
    def __init__(
        self,
        pack: Callable[[Tensor], Any],
        unpack: Callable[[Any], Tensor],
        checks: Iterable[Owners],
    ) -> None:
        update_wrapper(self, pack)  # torch knows its own hooks by their attributes
        self._pack, self._unpack, self._checks = pack, unpack, checks

    def __call__(self, tensor: Tensor) -> Any:
        lineage = [(owners, owners.of_heir(tensor)) for owners in list(self._checks)]
        return self._pack(tensor), lineage

    def unpack(self, saved: Any) -> Tensor:
        packed, lineage = saved
        tensor = self._unpack(packed)
        for owners, owner in lineage:
            owners.bequeath(tensor, owner)
        return tensor
