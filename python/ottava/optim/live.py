"""What `optimizer.state` holds for a parameter: a dict that also answers to torch's names.

Code written for torch's AdamW reads and edits `state["exp_avg"]`. The first such use decodes the
moments under torch's names, and the next step encodes it again, which loses nothing.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._torch.dispatch import register_pytree_node
from ottava._torch.tensors import version_of
from ottava.optim import state
from ottava.optim.state import KEYS, TORCH_MOMENTS, StateFormat


@dataclass(slots=True, eq=False)
class StateInfo:
    """What the optimizer worked out when it last checked a state. None of it is saved."""

    checked_for: tuple[object, ...]  # the optimizer, the parameter and the options
    format: StateFormat
    device: torch.device
    has_master: bool
    offset: int = 0  # of this shard's first element in the whole parameter
    norm_weight: float = 1.0  # 1/n if n pipeline stages hold it, so that it counts once
    share: int = 0  # which ranks sum its squares; see ottava.distributed.optim.ranks
    as_dtensor: Callable[[Tensor], Tensor] | None = None
    is_captured: bool = False  # by a CUDA graph


class DecodedMoment(NamedTuple):
    """A moment that was handed out by name, and is no longer the state."""

    name: str
    tensor: "weakref.ref[Tensor]"
    version: int


class ParameterState(dict[str, Any]):
    """A state that notices changes, so that a step need not look into each state.

    `info` is None until the optimizer has checked it, and after each change; `last_info` stays.
    """

    info: StateInfo | None = None
    last_info: StateInfo | None = None
    _decoded: tuple[str, ...] = ()

    def fill(self, tensors: Mapping[str, object], info: StateInfo) -> list[DecodedMoment]:
        """Takes a checked state. The user's own keys stay."""
        handed_out = [(name, dict.get(self, name)) for name in self._decoded]
        self.info = None
        dict.update(self, tensors)
        for key in KEYS - tensors.keys():
            dict.pop(self, key, None)
        self.info, self.last_info, self._decoded = info, info, ()
        return [
            DecodedMoment(name, weakref.ref(moment), version_of(moment))
            for name, moment in handed_out
            if isinstance(moment, Tensor) and not moment.is_inference()
        ]

    def snapshot(self) -> dict[str, Any]:
        """A plain dict of the live tensors, once a GPU has finished with offloaded moments."""
        held, info = dict(self.items()), self.last_info
        moments, layout = held.get("moments"), held.get("layout")
        if info and isinstance(moments, Tensor) and isinstance(layout, Tensor):
            if moments.is_cpu and info.device.type == "cuda":
                torch.cuda.synchronize(info.device)
            if layout.is_cpu and not layout.any():  # a loop that resets every tensor in a state
                held["layout"] = info.format.header()
        return held

    def _is_encoded(self, key: object) -> bool:
        info = self.last_info
        if key not in TORCH_MOMENTS or info is None or not dict.__contains__(self, "moments"):
            return False
        return key != TORCH_MOMENTS[2] or info.format.amsgrad

    def _decode_for(self, key: str) -> None:
        info = self.last_info
        if info is None or not self._is_encoded(key):
            return
        if info.is_captured:
            raise RuntimeError(
                f"'{key}' is held in 8 bits, where a CUDA graph updates it: read it from "
                "torch_state_dict(), and change it with load_state_dict()"
            )
        with torch.inference_mode(False):
            rows = state.decode(self.snapshot(), info.format.shape, info.device)
            moments = [row.view(info.format.shape).clone() for row in rows]
            if info.as_dtensor:
                moments = list(map(info.as_dtensor, moments))
        self.info, self._decoded = None, TORCH_MOMENTS[: len(moments)]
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

    def __setitem__(self, key: str, value: object) -> None:
        if key in KEYS:
            if value is not None:
                self._decode_for(key)
            self.info = None
            self._decoded = tuple(name for name in self._decoded if name != key)
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        if key in KEYS:
            self._decode_for(key)
            self.info = None
        super().__delitem__(key)

    # dict's own methods would bypass those above.

    get = Mapping.get  # type: ignore[assignment]
    update = MutableMapping.update
    setdefault = MutableMapping.setdefault

    def pop(self, key: str, *default: object) -> Any:
        if key in KEYS:
            self._decode_for(key)
            self.info = None
        return super().pop(key, *default)

    def popitem(self) -> tuple[str, Any]:
        self.info = None
        return super().popitem()

    def clear(self) -> None:
        self.info = self.last_info = None
        super().clear()

    def __ior__(self, other: Any) -> "ParameterState":  # type: ignore[misc,override]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (self.snapshot(),)


def snapshot(held: Any) -> Any:
    """Copies any value of `optimizer.state`, where users may have put their own, as it is now."""
    if isinstance(held, ParameterState):
        return held.snapshot()
    return dict(held) if isinstance(held, Mapping) else held


def still_held(moments: list[DecodedMoment]) -> list[DecodedMoment]:
    """The handed-out moments that are alive. Raises, once, for a write that came too late."""
    alive = []
    for index, moment in enumerate(moments):
        if (tensor := moment.tensor()) is None:
            continue
        if version_of(tensor) != moment.version:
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
