"""One parameter's state: making it, checking it, and converting between ours and torch's.

Ours is a dict of plain tensors:

    step      int64; the number of updates so far
    moments   uint8; see src/kernels/optim/states.h
    layout    int64; the version, the position of the format in STATES, amsgrad, and the shape
    master    fp32; only for a small 16-bit parameter. See src/kernels/optim/master_store.h

torch's has `step`, `exp_avg`, `exp_avg_sq` and, with amsgrad, `max_exp_avg_sq`. Any other key is
the user's.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava._ops import ops
from ottava._torch.dtensor import local_part
from ottava.optim.options import STATES
from ottava.optim.pinned import pinned_zeros

# The version of state dicts. Version 1 has no master weights, which then start from the parameters.
VERSION = 2
_FORMAT_VERSION = 1  # of the bytes in `moments`

# Norm weights and biases are cheap to copy. The limit leaves out flat buffers of many parameters.
_LARGEST_WITH_MASTER = 16384

State = dict[str, Tensor]

TORCH_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
KEYS = frozenset({"step", "moments", "layout", "master", *TORCH_MOMENTS})


class StateFormat(NamedTuple):
    states: str
    amsgrad: bool
    shape: torch.Size

    def state_bytes(self) -> int:
        return ops.state_bytes(self.shape.numel(), self.states, self.amsgrad)

    def header(self) -> Tensor:
        numbers = [_FORMAT_VERSION, STATES.index(self.states), self.amsgrad, *self.shape]
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def needs_master(parameter: Tensor) -> bool:
    is_small = parameter.dim() <= 1 and parameter.numel() <= _LARGEST_WITH_MASTER
    return is_small and parameter.dtype != torch.float32


def is_blank(state: Mapping[str, object]) -> bool:
    """Whether it holds nothing of the optimizer's. A master weight alone is a leftover."""
    return KEYS.intersection(state.keys()) <= {"master"}


def check_version(version: object, newest: int = VERSION) -> None:
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise ValueError(f"its version is {version!r}, and this ottava reads up to {newest}")


def _tensor(state: Mapping[str, object], key: str) -> Tensor:
    value = state.get(key)
    if not isinstance(value, Tensor):
        raise ValueError(f"it has no tensor '{key}'")
    return value


def _format_of(state: Mapping[str, object]) -> StateFormat | None:
    """The format that a state's header names, or None if the state is torch's."""
    if "layout" not in state and "moments" not in state:
        return None
    header = _tensor(state, "layout")
    if header.dtype != torch.int64 or header.dim() != 1 or len(header) < 3:
        raise ValueError("its 'layout' is damaged")
    version, position, amsgrad, *shape = header.tolist()
    check_version(version, _FORMAT_VERSION)
    if not 0 <= position < len(STATES) or amsgrad not in (0, 1):
        raise ValueError("its 'layout' is damaged")
    return StateFormat(STATES[position], bool(amsgrad), torch.Size(shape))


def _check_shape(found: torch.Size, wanted: torch.Size) -> None:
    if found != wanted:
        raise ValueError(f"it is for shape {tuple(found)}, not {tuple(wanted)}")


def _step_of(state: Mapping[str, object]) -> int:
    step = state.get("step")
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not isinstance(step, int | float) or not 0 <= step < 2**62 or step != int(step):
        raise ValueError(f"its 'step' is {step!r}, which is not a count")
    return int(step)


def decode(state: Mapping[str, object], shape: torch.Size, device: torch.device) -> Tensor:
    """The moments of our state or torch's in fp32, one to a row. Refuses an unsound state."""
    stored = _format_of(state)
    if stored is None:
        names = TORCH_MOMENTS[: 2 + (state.get(TORCH_MOMENTS[2]) is not None)]
        values = torch.empty(len(names), shape.numel(), dtype=torch.float32, device=device)
        for row, name in zip(values, names, strict=True):
            moment = local_part(_tensor(state, name))
            _check_shape(moment.shape, shape)
            if not moment.is_floating_point():
                raise ValueError(f"its '{name}' has dtype {moment.dtype}")
            row.view(shape).copy_(moment.detach())
    else:
        _check_shape(stored.shape, shape)
        moments = _tensor(state, "moments")
        if moments.dtype != torch.uint8 or moments.shape != (stored.state_bytes(),):
            raise ValueError(
                f"its 'moments' must be {stored.state_bytes()} of uint8, "
                f"not {tuple(moments.shape)} of {moments.dtype}"
            )
        aligned = moments.to(device, copy=True)
        values = ops.decode_moments(aligned, shape.numel(), stored.states, stored.amsgrad)
    if values.numel() > 0:
        lowest, highest = values.amin(dim=1), values.amax(dim=1)
        if not (lowest.isfinite() & highest.isfinite()).all() or (lowest[1:] < 0).any():
            raise ValueError("it holds moments that are not finite, or squares below zero")
    return values


def check(
    state: Mapping[str, Any], wanted: StateFormat, device: torch.device, trust_moments: bool = False
) -> None:
    """Refuses a saved state that `adopt` should not take."""
    if is_blank(state):
        return
    _step_of(state)
    if "master" in state:
        _check_shape(_tensor(state, "master").shape, wanted.shape)
    if trust_moments and _format_of(state) == wanted:
        return
    if len(decode(state, wanted.shape, device)) == 2 and wanted.amsgrad:
        raise ValueError("it lacks the running maximum that amsgrad needs")


def has_learned(state: Mapping[str, object], shape: torch.Size) -> bool:
    """Whether a state is worth keeping for a parameter of this shape, rather than made anew."""
    if is_blank(state):
        return False
    stored = _format_of(state)
    if stored is None:
        return True
    return not _tensor(state, "moments").is_meta and (stored.shape == shape or _step_of(state) > 0)


def adopt(
    state: Mapping[str, Any],
    wanted: StateFormat,
    device: torch.device,
    *,
    offload: bool,
    with_master: bool,
    reusable: Collection[int],
) -> State:
    """A state with the wanted format on this device, made from ours, torch's or a blank one.

    `reusable` has the ids of the tensors that need no copy if they fit as they are.
    """
    if not has_learned(state, wanted.shape):
        state = {}
    pinned = offload and device.type == "cuda"

    def fits(key: str, dtype: torch.dtype, shape: tuple[int, ...], on_host: bool = False) -> bool:
        found = state.get(key)
        return (
            type(found) is Tensor
            and id(found) in reusable
            and (found.dtype, found.shape) == (dtype, shape)
            and (found.is_pinned() if on_host else found.device == device)
            and found.is_contiguous()
            and found.storage_offset() == 0
        )

    if fits("step", torch.int64, ()):
        step = state["step"]
    else:
        step = torch.full((), _step_of(state) if state else 0, dtype=torch.int64, device=device)
    if (
        fits("moments", torch.uint8, (wanted.state_bytes(),), pinned)
        and _format_of(state) == wanted
    ):
        moments = state["moments"]
    else:
        moments = _encoded(state, wanted, device, pinned)
    adopted = {"step": step, "moments": moments, "layout": wanted.header()}
    if with_master and fits("master", torch.float32, wanted.shape):
        adopted["master"] = state["master"]
    elif with_master:
        adopted["master"] = torch.zeros(wanted.shape, dtype=torch.float32, device=device)
        master = state.get("master")
        if isinstance(master, Tensor) and local_part(master).shape == wanted.shape:
            adopted["master"].copy_(local_part(master).detach())
    return adopted


def _encoded(
    state: Mapping[str, Any], wanted: StateFormat, device: torch.device, pinned: bool
) -> Tensor:
    if pinned:
        moments = pinned_zeros(wanted.state_bytes(), device)
    else:
        moments = torch.zeros(wanted.state_bytes(), dtype=torch.uint8, device=device)
    if state and _format_of(state) == wanted and _tensor(state, "moments").shape == moments.shape:
        moments.copy_(state["moments"])
    elif state:
        values = decode(state, wanted.shape, device)
        if wanted.amsgrad and len(values) == 2:
            values = values[[0, 1, 1]]
        moments.copy_(ops.encode_moments(values[: 2 + wanted.amsgrad], wanted.states))
    return moments


def to_torch(state: State, shape: torch.Size, device: torch.device) -> State:
    """The state as torch's AdamW holds it, exactly, on the host. `device` does the decoding."""
    rows = dict(zip(TORCH_MOMENTS, decode(state, shape, device), strict=False))
    if "master" in state:
        rows["master"] = state["master"]
    step = torch.tensor(_step_of(state), dtype=torch.float32, device="cpu")
    return {"step": step} | {name: x.view(shape).to("cpu", copy=True) for name, x in rows.items()}
