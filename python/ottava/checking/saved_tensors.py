"""Keeps a saved tensor's owner known through saved-tensor hooks, which may hand back a copy."""

from collections.abc import Iterable
from functools import update_wrapper

from torch import Tensor
from torch.fx import GraphModule

from ottava._torch.autograd import Pack, Unpack, replace_saved_tensor_hooks, saved_tensor_hooks
from ottava.checking.owners import Owner, Owners

_Saved = tuple[object, list[tuple[Owners, Owner | None]]]


def follow_hooks(checks: Iterable[Owners]) -> None:
    """Replaces the hooks that are in force. The context that set them removes these instead."""
    hooks = saved_tensor_hooks()
    # The compiler takes a GraphModule into its graph, and would compile again for other hooks.
    if hooks is None or isinstance(hooks[0], _OwnerKeeper | GraphModule):
        return
    keeper = _OwnerKeeper(*hooks, checks)
    replace_saved_tensor_hooks(keeper, keeper.unpack)


class _OwnerKeeper:
    def __init__(self, pack: Pack, unpack: Unpack, checks: Iterable[Owners]) -> None:
        update_wrapper(self, pack)  # torch knows its own hooks by their attributes
        self._pack, self._unpack, self._checks = pack, unpack, checks

    def __call__(self, tensor: Tensor) -> _Saved:
        known = [(owners, owners.of_derived(tensor)) for owners in list(self._checks)]
        return self._pack(tensor), known

    def unpack(self, saved: _Saved) -> Tensor:
        packed, known = saved
        tensor = self._unpack(packed)
        for owners, owner in known:
            owners.link(tensor, owner)
        return tensor
