"""The optimizer."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it imports lazily
from torch.optim.optimizer import Optimizer, ParamsT

from ottava._dtensor import local_part
from ottava._ops import FLOAT_DTYPES, ops
from ottava.optim import checkpoint, hooks, options, state
from ottava.optim.batch import Batch, Slot
from ottava.optim.gradient import ScaledGradient
from ottava.optim.options import Group
from ottava.optim.skips import SkipCounter
from ottava.optim.sorting import Order, Survey
from ottava.optim.spent import CANNOT_ACCUMULATE, CANNOT_UNSCALE, SpentGradient

if TYPE_CHECKING:
    from ottava.distributed.optimizer import Ranks


class AdamW(Optimizer):
    """torch.optim.AdamW with 8-bit moments, in one fused pass that never waits for the device.

    16-bit parameters are rounded stochastically, so they need no master copy. A step with a
    non-finite gradient changes nothing, and is counted in `skipped_steps`. `foreach`, `fused` and
    `capturable` choose among torch's implementations; this one is always all three.

    Args:
        states: how moments are stored: "fp8", "hif8", "mxfp8" or "fp32".
        grads: "fp16" holds each `.grad` as fp16 times a scale.
        max_grad_norm: clips the norm of all gradients together. `.grad` is not changed.
        offload: keeps the moments of parameters that are on a GPU in pinned host memory.
        step_in_backward: updates each parameter as soon as its gradient is ready, and frees the
            gradient. Call `step()` after each backward pass all the same.

    Attributes:
        ranks: its place among the ranks of a distributed run, which ottava.distributed keeps.
    """

    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        states: str = "fp8",
        grads: str | None = None,
        max_grad_norm: float | None = None,
        offload: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "differentiable": differentiable,
            "states": states,
            "grads": grads,
            "max_grad_norm": max_grad_norm,
            "offload": offload,
            "step_in_backward": step_in_backward,
        }
        options.check_group(defaults)
        self._start(skipped_steps=0)
        super().__init__(params, defaults)

    def _start(self, skipped_steps: int) -> None:
        self._slots: dict[int, Slot] = {}  # by id: hashing a tensor runs Python code
        self._order: Order | None = None
        self._skips = SkipCounter(skipped_steps)
        self._verdict: Tensor | None = None
        # The parameters that this backward pass has updated, and their gradients' squared norms.
        self._stepped: dict[Tensor, Tensor] = {}
        self.ranks: Ranks | None = None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            from ottava.distributed import optimizer

            self.ranks = optimizer.Ranks()

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, after unscaling and before clipping, on the device."""
        return None if self._verdict is None else self._verdict[0]

    @property
    def skipped_steps(self) -> int:
        """How many steps had a non-finite gradient. Reading it waits for the device."""
        return self._skips.total

    # Parameters and their state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            options.check_group(group)
            for name in ("max_grad_norm", "step_in_backward"):
                options.shared_option(self.param_groups, name)
            for parameter in group["params"]:
                if parameter.requires_grad:
                    _check_dtype(parameter)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        _drop_repeats(group)
        self._enrol(group)

    def _enrol(self, group: Group) -> None:
        """Gives each trainable parameter its state now, as distributed checkpointing needs."""
        for parameter in group["params"]:
            self._slot(parameter)
            if parameter.requires_grad or self.state.get(parameter):
                self._adopt(parameter, group)

    def _slot(self, parameter: Tensor) -> Slot:
        if id(parameter) not in self._slots:
            self._slots[id(parameter)] = Slot(identity=len(self._slots))
        return self._slots[id(parameter)]

    def identity_of(self, parameter: Tensor) -> int:
        """The number that seeds a parameter's rounding: at first, its position among them all."""
        return self._slot(parameter).identity

    def identify(self, parameter: Tensor, identity: int, copies: int = 1) -> None:
        """For ottava.distributed: the same identity on each rank that steps this parameter.

        `copies` is how many of the ranks that add up their norms hold it.
        """
        slot, self._order = self._slot(parameter), None
        slot.identity, slot.norm_weight = identity, 1 / copies

    def _layout(self, parameter: Tensor, group: Group) -> state.Layout:
        return state.Layout(group["states"], bool(group["amsgrad"]), local_part(parameter).shape)

    def _adopt(self, parameter: Tensor, group: Group) -> Slot:
        """Brings the parameter's state, whoever put it there, to the group's form and place."""
        _check_dtype(parameter)
        self._order = None
        slot, local = self._slot(parameter), local_part(parameter)
        found = self.state.get(parameter, {})
        if "moments" in found and found["moments"].is_meta:
            found = {}
        self._wait_for_offloaded([parameter])
        layout = self._layout(parameter, group)
        try:
            slot.state = state.adopt(found, layout, local.device, group["offload"])
        except ValueError as error:
            raise ValueError(f"the state of parameter {slot.identity}: {error}") from None
        # A frozen parameter takes no hook, so it comes here again with its first gradient.
        listens = _listens(group)
        settled = parameter.requires_grad or not listens
        slot.checked_for = (options.storage_options(group), local.device) if settled else ()
        self.state[parameter] = dict(slot.state)
        if local.is_cuda:
            self._skips.counts(local.device)  # moves them now, which a CUDA graph could not
        if self.ranks:
            self.ranks.place(parameter, slot, self.state[parameter], layout.amsgrad)
        index = next(i for i, each in enumerate(self.param_groups) if each is group)
        hooks.listen(parameter, self._on_gradient if listens else None, index)
        return slot

    def _wait_for_offloaded(self, parameters: Iterable[Tensor]) -> None:
        devices = set()
        for parameter in parameters:
            held = self._slot(parameter).state
            if held and held["moments"].is_cpu and held["step"].is_cuda:
                devices.add(held["step"].device)
        for device in devices:
            torch.cuda.synchronize(device)

    # The step

    def _ready_slot(self, parameter: Tensor, group: Group) -> Slot:
        slot, found = self._slots.get(id(parameter)), self.state[parameter]
        if (
            slot is None
            or slot.checked_for != (options.storage_options(group), local_part(parameter).device)
            or slot.state["moments"] is not found.get("moments")
            or slot.state["step"] is not found.get("step")
        ):
            return self._adopt(parameter, group)
        return slot

    def _batches(self) -> list[Batch]:
        survey = Survey([(group, group["params"]) for group in self.param_groups])
        if self._order is None or not self._order.holds_for(survey, self.state):
            self._order = None  # so that each replaced state is freed at once
            self._order = Order(survey, self.state, self._ready_slot)
        return [survey.filled(batch) for batch in self._order.batches]

    def _squared_norm(self, batches: list[Batch]) -> Tensor:
        """One fp64 number on the device, from which clipping and skipping follow."""
        first = next((p for group in self.param_groups for p in group["params"]), None)
        idle_device = "cpu" if first is None or first.is_meta else first.device
        device = batches[0].device if batches else idle_device
        if self.ranks:
            return self.ranks.squared_norm(batches, torch.device(device))
        total = torch.zeros((), dtype=torch.float64, device=device)
        for batch in batches:
            batch.add_squared_norm(total)
        return total

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        stepped, self._stepped = self._stepped, {}
        for parameter in stepped:
            if type(parameter.grad) is SpentGradient:
                parameter.grad = None
        scaler = [getattr(self, name, None) for name in ("grad_scale", "found_inf")]
        with_scaler = scaler[1] is not None
        if with_scaler and self.param_groups[0]["step_in_backward"]:
            raise RuntimeError(CANNOT_UNSCALE)
        max_norm = options.shared_option(self.param_groups, "max_grad_norm")
        if self.ranks:
            self.ranks.finish_gradients(self.param_groups)
        batches = self._batches()
        total = self._squared_norm(batches)
        if stepped:
            total += torch.stack([each.to(total.device) for each in stepped.values()]).sum()
        self._verdict = ops.judge_step(
            total,
            self._skips.counts(total.device),
            math.inf if max_norm is None else max_norm,
            *(x.to(total.device, torch.float32) if torch.is_tensor(x) else None for x in scaler),
        )
        for batch in batches:
            batch.update(self._verdict)
            if _listens(batch.group) and not batch.scaled:  # no hook saw these gradients
                hooks.reattach(batch.group["params"])
        self._skips.report(with_scaler)

    @_disable_dynamo
    def _on_gradient(self, parameter: Tensor, group_index: int) -> None:
        group, gradient = self.param_groups[group_index], parameter.grad
        if gradient is None:
            return
        if group["step_in_backward"]:
            self._step_in_backward(parameter, gradient, group)
        elif group["grads"] == "fp16" and type(gradient) is Tensor:
            if gradient.is_sparse:
                raise ValueError("a gradient must be dense")
            if gradient.requires_grad:
                raise RuntimeError("grads='fp16' cannot keep the graph of create_graph=True")
            parameter.grad = ScaledGradient.encode(gradient)
        elif group["grads"] == "fp16" and self.ranks:
            self.ranks.hold_in_fp16(gradient)

    @torch.no_grad()
    def _step_in_backward(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        options.check_step_in_backward(group)
        if parameter in self._stepped:
            raise RuntimeError(CANNOT_ACCUMULATE)
        survey = Survey([(group, [parameter])])
        (batch,) = map(survey.filled, survey.sort(self._ready_slot))
        total = torch.zeros((), dtype=torch.float64, device=batch.device)
        batch.add_squared_norm(total)
        batch.update(ops.judge_step(total, None, math.inf, None, None))
        self._stepped[parameter] = total
        parameter.grad = SpentGradient(gradient, total)

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """Plain tensors and numbers. As with torch's optimizers, the tensors are the live ones."""
        self._wait_for_offloaded(self.state)
        saved = super().state_dict()
        saved["state"] = {key: dict(held) for key, held in saved["state"].items() if held}
        if self.ranks:
            self.ranks.make_portable(saved, self.param_groups)
        saved["param_groups"][0]["skipped_steps"] = self.skipped_steps
        return saved | {"version": state.VERSION, "state_count": len(saved["state"])}

    def torch_state_dict(self) -> dict[str, Any]:
        """What torch.optim.AdamW loads. Its moments are fp32 copies on the host, and exact."""
        saved = self.state_dict()
        exported: dict[str, Any] = {"state": {}, "param_groups": []}
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            ours = (*options.OWN_OPTIONS, "skipped_steps")
            kept = {key: value for key, value in saved_group.items() if key not in ours}
            exported["param_groups"].append(options.TORCH_OPTIONS | kept)
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                held = saved["state"].get(key)
                if held and local_part(parameter) is parameter:
                    exported["state"][key] = state.to_torch(held, parameter.shape, parameter.device)
                elif held:  # a shard's moments are saved in this form
                    exported["state"][key] = held | {"step": held["step"].float()}
        return exported

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads ours, with any `states`, or torch.optim.AdamW's. A refusal changes nothing.

        Hyperparameters come from the checkpoint. The options that torch's AdamW lacks stay as
        they are here, and the moments are converted to suit them.
        """
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = pre_hook(self, state_dict) or state_dict
        try:
            groups = checkpoint.read_groups(state_dict, self.param_groups)
            states = checkpoint.read_states(state_dict, groups)
            if self.ranks:
                states = self.ranks.own_parts(states)
            skipped_steps = checkpoint.read_skipped_steps(state_dict)
            self._check_states(groups, states)
        except ValueError as error:
            raise ValueError(f"this optimizer cannot load the checkpoint: {error}") from None

        self._skips = SkipCounter(skipped_steps)
        self.state.clear()
        self.state.update({parameter: held for parameter, held in states.items() if held})
        checkpoint.update_groups(self.param_groups, groups)
        for group in self.param_groups:
            self._enrol(group)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _check_states(self, groups: list[Group], states: dict[Tensor, Any]) -> None:
        for group in groups:
            for parameter in group["params"]:
                device = local_part(parameter).device
                try:
                    state.check(states[parameter], self._layout(parameter, group), device)
                except ValueError as error:
                    identity = self.identity_of(parameter)
                    raise ValueError(f"the state of parameter {identity}: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        self._wait_for_offloaded(self.state)
        return super().__getstate__() | {"skipped_steps": self.skipped_steps}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._start(saved.pop("skipped_steps", 0))
        super().__setstate__(saved)
        for group in self.param_groups:
            self._enrol(group)


def _listens(group: Group) -> bool:
    return group["grads"] is not None or bool(group["step_in_backward"])


def _check_dtype(parameter: Tensor) -> None:
    if parameter.dtype not in FLOAT_DTYPES:
        raise TypeError(f"parameters must be float32, bfloat16 or float16, not {parameter.dtype}")


def _drop_repeats(group: Group) -> None:
    """A parameter that is listed twice, as a tied one can be, is still updated once."""
    positions = {id(parameter): index for index, parameter in enumerate(group["params"])}
    for key in ("params", "param_names"):
        if key in group:
            group[key] = [group[key][index] for index in positions.values()]
