"""The optimizer."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it imports lazily
from torch.optim.optimizer import Optimizer, ParamsT

from ottava._dtensor import local_part
from ottava._interrupts import Uninterrupted
from ottava._ops import ops
from ottava.optim import checkpoint, hooks, live, loss_scale, options, state
from ottava.optim.batch import Batch
from ottava.optim.gradient import ScaledGradient
from ottava.optim.keeper import StateKeeper, check_dtype
from ottava.optim.options import Group
from ottava.optim.skips import SkipCounter
from ottava.optim.spent import CANNOT_ACCUMULATE, CANNOT_UNSCALE, SpentGradient

if TYPE_CHECKING:
    from ottava.distributed.optimizer import Ranks


class AdamW(Optimizer):
    """torch.optim.AdamW with 8-bit moments, in one fused pass that never waits for the device.

    16-bit parameters are rounded stochastically, so only small vectors get a master weight. A step
    with a non-finite gradient changes nothing, and is counted in `skipped_steps`. `foreach` and
    `fused` choose among torch's implementations; this one is always both.

    Args:
        capturable: makes the state now, so that a CUDA graph can capture even the first step.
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
        self.state = defaultdict(live.ParameterState)
        if capturable:
            self._keeper.complete(self)

    def _start(self, skipped_steps: int) -> None:
        self._keeper = StateKeeper()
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

    # Parameters

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            options.check_group(group)
            for name in ("max_grad_norm", "step_in_backward"):
                options.shared_option(self.param_groups, name)
            for parameter in group["params"]:
                if parameter.requires_grad:
                    check_dtype(parameter)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        _drop_repeats(group)
        self._listen(group)

    def _listen(self, group: Group) -> None:
        if group["step_in_backward"]:
            loss_scale.watch_scalers()
        hooks.listen(group["params"], self._on_gradient if _listens(group) else None)

    # The step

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
        with Uninterrupted():
            self._step()
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        for parameter in self._stepped:
            if type(parameter.grad) is SpentGradient:
                parameter.grad = None
        stepped, self._stepped = self._stepped, {}
        scale, overflow = (getattr(self, name, None) for name in ("grad_scale", "found_inf"))
        if overflow is not None and self.param_groups[0]["step_in_backward"]:
            raise RuntimeError(CANNOT_UNSCALE)
        max_norm = options.shared_option(self.param_groups, "max_grad_norm")
        if self.ranks:
            self.ranks.finish_gradients(self.param_groups)
        is_first = not self.state
        batches = self._keeper.batches(self)
        total = self._squared_norm(batches)
        if stepped:
            total += torch.stack([each.to(total.device) for each in stepped.values()]).sum()
        # torch's get_state_dict has an optimizer make its state by a step that must not count.
        if is_first and all(map(_has_no_rate, self.param_groups)) and total.item() == 0:
            return
        scaler = (
            x.to(total.device, torch.float32) if torch.is_tensor(x) else None
            for x in (scale, overflow)
        )
        self._verdict = ops.compute_step_status(
            total,
            self._skips.counts(total.device),
            math.inf if max_norm is None else max_norm,
            *scaler,
        )
        for batch in batches:
            batch.update(self._verdict)
        for batch in batches:
            if isinstance(scale, Tensor):
                batch.unscale(scale)
            members = batch.members
            if _listens(members.group) and not members.scaled:  # no hook saw these gradients
                self._listen(members.group)
        self._skips.report(with_scaler=overflow is not None)

    @_disable_dynamo
    def _on_gradient(self, parameter: Tensor) -> None:
        group, gradient = self._keeper.group_of(self, parameter), parameter.grad
        if group is None or gradient is None:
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
        if loss_scale.is_backward_scaled():
            parameter.grad = None  # or the next backward pass would add to it
            raise RuntimeError(CANNOT_UNSCALE)
        if parameter in self._stepped:
            raise RuntimeError(CANNOT_ACCUMULATE)
        batch = self._keeper.batch_of(self, parameter, group)
        total = torch.zeros((), dtype=torch.float64, device=batch.device)
        batch.add_squared_norm(total)
        # Before the update, so that after an exception step() cannot apply the gradient again.
        self._stepped[parameter] = total
        parameter.grad = SpentGradient(gradient, total)
        batch.update(ops.compute_step_status(total, None, math.inf, None, None))

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """Plain tensors and numbers. As with torch's optimizers, the tensors are the live ones."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        saved, users = checkpoint.pack(self.param_groups, self._keeper.for_saving(self))
        if self.ranks:
            self.ranks.make_portable(saved, self.param_groups)
        for key, entries in users.items():
            saved["state"][key] |= entries
        saved["param_groups"][0]["skipped_steps"] = self.skipped_steps
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            saved = post_hook(self, saved) or saved
        return saved | {"version": state.VERSION, "state_count": checkpoint.count_states(saved)}

    def torch_state_dict(self) -> dict[str, Any]:
        """What torch.optim.AdamW loads. Its moments are fp32 copies on the host, and exact."""
        saved = self.state_dict()
        exported: dict[str, Any] = {"state": saved["state"], "param_groups": []}
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            ours = (*options.OWN_OPTIONS, "skipped_steps")
            kept = {key: value for key, value in saved_group.items() if key not in ours}
            exported["param_groups"].append(options.TORCH_OPTIONS | kept)
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                held, users = checkpoint.split_state(saved["state"].get(key, {}))
                if held and local_part(parameter) is parameter:
                    decoded = state.to_torch(held, parameter.shape, parameter.device)
                    exported["state"][key] = decoded | users
                elif held:  # a shard's moments are saved in this form
                    exported["state"][key]["step"] = held["step"].float()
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
            saved = checkpoint.read_states(state_dict, groups)
            if self.ranks:
                saved = saved._replace(ours=self.ranks.own_parts(saved.ours))
            skipped_steps = checkpoint.read_skipped_steps(state_dict)
            self._keeper.check(self, groups, saved.ours)
        except ValueError as error:
            raise ValueError(f"this optimizer cannot load the checkpoint: {error}") from None

        self._skips = SkipCounter(skipped_steps)
        checkpoint.update_groups(self.param_groups, groups)
        self._keeper.load(self, saved)
        for group in self.param_groups:
            self._listen(group)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    # For ottava.distributed's checkpoints, which hold no second copy of all moments

    def local_state_dict(self) -> dict[str, Any]:
        """The live states and groups, with no shard's moments decoded."""
        saved, users = checkpoint.pack(self.param_groups, self._keeper.for_saving(self))
        for key, entries in users.items():
            saved["state"][key] |= entries
        saved["param_groups"][0]["skipped_steps"] = self.skipped_steps
        return saved

    def check_local_state(self, parameter: Tensor, group: Group, held: dict[str, Any]) -> None:
        """Refuses what `load_local_state` should not take."""
        self._keeper.check(self, [group | {"params": [parameter]}], {parameter: held})

    def load_local_state(self, parameter: Tensor, group: Group, held: dict[str, Any]) -> None:
        """Takes over the state of this rank's part of a parameter, in either form."""
        ours, users = checkpoint.split_state(held)
        if users:
            self.state[parameter] = live.ParameterState(checkpoint.moved(users, parameter.device))
        if not state.is_blank(ours):
            self._keeper.adopt(self, parameter, group, ours, set(map(id, ours.values())))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"skipped_steps": self.skipped_steps}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._start(saved.pop("skipped_steps", 0))
        super().__setstate__(saved)
        self.state = defaultdict(live.ParameterState, self.state)
        self._keeper.settle(self)
        for group in self.param_groups:
            self._listen(group)


def _listens(group: Group) -> bool:
    return group["grads"] is not None or bool(group["step_in_backward"])


def _has_no_rate(group: Group) -> bool:
    lr = group["lr"]
    return (not isinstance(lr, Tensor) or lr.is_cpu) and bool(lr == 0)


def _drop_repeats(group: Group) -> None:
    """A parameter that is listed twice, as a tied one can be, is still updated once."""
    positions = {id(parameter): index for index, parameter in enumerate(group["params"])}
    for key in ("params", "param_names"):
        if key in group:
            group[key] = [group[key][index] for index in positions.values()]
