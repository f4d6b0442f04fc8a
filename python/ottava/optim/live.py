"""What `optimizer.state` holds for a parameter: a dict that also answers to torch's names.

Code written for torch's AdamW reads and edits `state["exp_avg"]`. The first such use turns the
state into torch's form, and the next step encodes it again, which loses nothing.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from ottava.optim import state
from ottava.optim.state import KEYS, TORCH_MOMENTS, Layout


@dataclass(slots=True, eq=False)
class Slot:
    """What the optimizer worked out when it last checked a state. None of it is saved."""

    checked_for: tuple[Any, ...]  # the optimizer, the parameter and the options
    layout: Layout
    device: torch.device
    has_master: bool
    offset: int = 0  # of this shard's first element in the whole parameter
    norm_weight: float = 1.0  # 1/n for a parameter that n of the ranks that sum their norms hold
    share: int = 0  # which ranks sum its squares; see ottava.distributed.optimizer
    as_dtensor: Callable[[Tensor], Tensor] | None = None
    is_captured: bool = False  # by a CUDA graph


class DecodedMoment(NamedTuple):
    """A moment that was handed out by name, and is no longer the state."""

    name: str
    tensor: "weakref.ref[Tensor]"
    version: int


class ParameterState(dict[str, Any]):
    """Notices changes, so that a step need not look into each state.

    Attributes:
        slot: None until the optimizer has checked the state, and again after any change.
        last_slot: the same, but it outlasts a change.
    """

    slot: Slot | None = None
    last_slot: Slot | None = None
    _decoded: tuple[str, ...] = ()

    def fill(self, tensors: Mapping[str, Any], slot: Slot) -> list[DecodedMoment]:
        """Takes a checked state. The user's own keys stay."""
        handed_out = [(name, dict.get(self, name)) for name in self._decoded]
        self.slot = None
        dict.update(self, tensors)
        for key in KEYS - tensors.keys():
            dict.pop(self, key, None)
        self.slot, self.last_slot, self._decoded = slot, slot, ()
        return [
            DecodedMoment(name, weakref.ref(moment), moment._version)
            for name, moment in handed_out
            if isinstance(moment, Tensor) and not moment.is_inference()
        ]

    def snapshot(self) -> dict[str, Any]:
        """A plain dict of the live tensors, once a GPU has finished with offloaded moments."""
        held, slot = dict(self.items()), self.last_slot
        moments, layout = held.get("moments"), held.get("layout")
        if slot and isinstance(moments, Tensor) and isinstance(layout, Tensor):
            if moments.is_cpu and slot.device.type == "cuda":
                torch.cuda.synchronize(slot.device)
            if layout.is_cpu and not layout.any():  # a loop that resets every tensor in a state
                held["layout"] = slot.layout.header()
        return held

    def _is_encoded(self, key: object) -> bool:
        slot = self.last_slot
        if key not in TORCH_MOMENTS or slot is None or not dict.__contains__(self, "moments"):
            return False
        return key != TORCH_MOMENTS[2] or slot.layout.amsgrad

    def _decode_for(self, key: str) -> None:
        slot = self.last_slot
        if slot is None or not self._is_encoded(key):
            return
        if slot.is_captured:
            raise RuntimeError(
                f"'{key}' is held in 8 bits, where a CUDA graph updates it: read it from "
                "torch_state_dict(), and change it with load_state_dict()"
            )
        with torch.inference_mode(False):
            rows = state.decode(self.snapshot(), slot.layout.shape, slot.device)
            moments = [row.view(slot.layout.shape).clone() for row in rows]
            if slot.as_dtensor:
                moments = list(map(slot.as_dtensor, moments))
        self.slot, self._decoded = None, TORCH_MOMENTS[: len(moments)]
        dict.update(self, zip(self._decoded, moments, strict=True))
        for name in ("moments", "layout"):
            dict.pop(self, name)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._is_encoded(key)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.keys()))  # reading a value may change the keys

    def __getitem__(self, key: str) -> Any:
        self._decode_for(key)
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key in KEYS:
            if value is not None:
                self._decode_for(key)
            self.slot = None
            self._decoded = tuple(name for name in self._decoded if name != key)
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        if key in KEYS:
            self._decode_for(key)
            self.slot = None
        super().__delitem__(key)

    # dict's own methods would bypass those above.

    get = Mapping.get  # type: ignore[assignment]
    update = MutableMapping.update
    setdefault = MutableMapping.setdefault

    def pop(self, key: str, *default: Any) -> Any:
        if key in KEYS:
            self._decode_for(key)
            self.slot = None
        return super().pop(key, *default)

    def popitem(self) -> tuple[str, Any]:
        self.slot = None
        return super().popitem()

    def clear(self) -> None:
        self.slot = self.last_slot = None
        super().clear()

    def __ior__(self, other: Any) -> "ParameterState":  # type: ignore[misc,override]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.snapshot(),)


def snapshot(held: Any) -> Any:
    """Of any value of `optimizer.state`, where users may have put their own."""
    if isinstance(held, ParameterState):
        return held.snapshot()
    return dict(held) if isinstance(held, Mapping) else held


def still_held(moments: list[DecodedMoment]) -> list[DecodedMoment]:
    """Refuses a write that came too late to count, once."""
    alive = []
    for index, moment in enumerate(moments):
        if (tensor := moment.tensor()) is None:
            continue
        if tensor._version != moment.version:
            del moments[index]
            raise RuntimeError(
                f"a tensor that was a parameter's '{moment.name}' before an earlier step has been "
                f"written to, which changed nothing: take state['{moment.name}'] anew for each edit"
            )
        alive.append(moment)
    return alive


# torch's tree functions look into a dict, but not into a subclass of it.
register_pytree_node(
    ParameterState,
    lambda held: (list(held.values()), list(held.keys())),
    lambda values, keys: dict(zip(keys, values, strict=True)),
)
