"""One parameter's state: making it, checking it, and converting between its forms.

Ours is a dict of three plain tensors:

    step      int64; the number of updates so far
    moments   uint8; see include/ottava/optim/states.h
    layout    int64; the version, the position of the format in STATES, amsgrad, and the shape

torch's has `step`, `exp_avg`, `exp_avg_sq` and, with amsgrad, `max_exp_avg_sq`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._ops import ops
from ottava.optim.options import STATES
from ottava.optim.pinned import pinned_zeros

VERSION = 1

State = dict[str, Tensor]

TORCH_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class Layout(NamedTuple):
    states: str
    amsgrad: bool
    shape: torch.Size

    def state_bytes(self) -> int:
        return int(ops.state_bytes(self.shape.numel(), self.states, self.amsgrad))


def check_version(version: Any) -> None:
    if not isinstance(version, int) or not 1 <= version <= VERSION:
        raise ValueError(f"its version is {version!r}, and this ottava reads up to {VERSION}")


def _tensor(state: Mapping[str, Any], key: str) -> Tensor:
    value = state.get(key)
    if not isinstance(value, Tensor):
        raise ValueError(f"it has no tensor '{key}'")
    return value


def _layout_of(state: Mapping[str, Any]) -> Layout | None:
    """None for torch's form."""
    if "layout" not in state and "moments" not in state:
        return None
    header = _tensor(state, "layout")
    if header.dtype != torch.int64 or header.dim() != 1 or len(header) < 3:
        raise ValueError("its 'layout' is damaged")
    version, position, amsgrad, *shape = header.tolist()
    check_version(version)
    if not 0 <= position < len(STATES) or amsgrad not in (0, 1):
        raise ValueError("its 'layout' is damaged")
    return Layout(STATES[position], bool(amsgrad), torch.Size(shape))


def _check_shape(found: torch.Size, wanted: torch.Size) -> None:
    if found != wanted:
        raise ValueError(f"it is for shape {tuple(found)}, not {tuple(wanted)}")


def _step_of(state: Mapping[str, Any]) -> int:
    step = state.get("step")
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not isinstance(step, int | float) or not 0 <= step < 2**62 or step != int(step):
        raise ValueError(f"its 'step' is {step!r}, which is not a count")
    return int(step)


def decode(state: Mapping[str, Any], shape: torch.Size, device: torch.device) -> Tensor:
    """The moments of either form in fp32, one to a row. Refuses a state that is not sound."""
    layout = _layout_of(state)
    if layout is None:
        names = TORCH_MOMENTS if TORCH_MOMENTS[2] in state else TORCH_MOMENTS[:2]
        values = torch.empty(len(names), shape.numel(), dtype=torch.float32, device=device)
        for row, name in zip(values, names, strict=True):
            moment = _tensor(state, name)
            _check_shape(moment.shape, shape)
            if not moment.is_floating_point():
                raise ValueError(f"its '{name}' has dtype {moment.dtype}")
            row.view(shape).copy_(moment.detach())
    else:
        _check_shape(layout.shape, shape)
        moments = _tensor(state, "moments")
        if moments.dtype != torch.uint8 or moments.shape != (layout.state_bytes(),):
            raise ValueError(
                f"its 'moments' must be {layout.state_bytes()} of uint8, "
                f"not {tuple(moments.shape)} of {moments.dtype}"
            )
        aligned = moments.to(device, copy=True)
        values = ops.decode_moments(aligned, shape.numel(), layout.states, layout.amsgrad)
    if values.numel() > 0:
        lowest, highest = values.amin(dim=1), values.amax(dim=1)
        if not (lowest.isfinite() & highest.isfinite()).all() or (lowest[1:] < 0).any():
            raise ValueError("it holds moments that are not finite, or squares below zero")
    return values


def check(state: Any, layout: Layout, device: torch.device) -> None:
    """Refuses a saved state that `adopt` should not take."""
    if not isinstance(state, Mapping):
        raise ValueError(f"it is a {type(state).__name__}, not a dict")
    if state:
        _step_of(state)
        if len(decode(state, layout.shape, device)) == 2 and layout.amsgrad:
            raise ValueError("it lacks the running maximum that amsgrad needs")


def adopt(state: Mapping[str, Any], layout: Layout, device: torch.device, offload: bool) -> State:
    """A new state with this layout and place, from one of either form or from an empty dict."""
    step = _step_of(state) if state else 0
    if offload and device.type == "cuda":
        moments = pinned_zeros(layout.state_bytes(), device)
    else:
        moments = torch.zeros(layout.state_bytes(), dtype=torch.uint8, device=device)
    if state and _layout_of(state) == layout and _tensor(state, "moments").shape == moments.shape:
        moments.copy_(state["moments"])
    elif state:
        values = decode(state, layout.shape, device)
        if layout.amsgrad and len(values) == 2:
            values = values[[0, 1, 1]]
        moments.copy_(ops.encode_moments(values[: 2 + layout.amsgrad], layout.states))
    header = [VERSION, STATES.index(layout.states), layout.amsgrad, *layout.shape]
    return {
        "step": torch.full((), step, dtype=torch.int64, device=device),
        "moments": moments,
        "layout": torch.tensor(header, dtype=torch.int64, device="cpu"),
    }


def to_torch(state: State, shape: torch.Size, device: torch.device) -> State:
    """torch's form, in fp32 on the host; `device` does the decoding. It loses nothing."""
    rows = zip(TORCH_MOMENTS, decode(state, shape, device), strict=False)
    step = torch.tensor(_step_of(state), dtype=torch.float32, device="cpu")
    return {"step": step} | {name: row.view(shape).to("cpu", copy=True) for name, row in rows}
