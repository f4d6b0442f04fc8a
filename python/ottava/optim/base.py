"""A step around any update rule: the norm, clipping, skipping, loss scaling and gradient hooks."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from ottava import _hooks
from ottava._interrupts import Uninterrupted
from ottava._ops import ops
from ottava._torch.compiler import never_compiled
from ottava._torch.process_groups import is_distributed
from ottava.optim import hooks, live, loss_scale, options
from ottava.optim.batch import Batch
from ottava.optim.gradient import ScaledGradient
from ottava.optim.keeper import StateKeeper, check_dtype
from ottava.optim.options import Group
from ottava.optim.ranks import Ranks
from ottava.optim.skips import SkipCounter
from ottava.optim.spent import CANNOT_ACCUMULATE, CANNOT_UNSCALE, SpentGradient


class FusedOptimizer(Optimizer):
    """Decides on the device whether and how far to step, and has `_update` do it batch by batch.

    Attributes:
        ranks: its place among the ranks of a distributed run, which ottava.distributed keeps.
        skips: counts the steps that had a non-finite gradient.
    """

    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, defaults: Group, capturable: bool) -> None:
        options.check_group(defaults)
        self._start(skipped_steps=0)
        super().__init__(params, defaults)
        self.state = defaultdict(live.ParameterState)
        if capturable:
            self._keeper.complete(self)

    def _update(self, batch: Batch, status: Tensor) -> None:
        """Applies the rule. `status` is the StepStatus: whether to skip, and how to scale."""
        raise NotImplementedError

    def _start(self, skipped_steps: int) -> None:
        self._keeper = StateKeeper()
        self.skips = SkipCounter(skipped_steps)
        self._status: Tensor | None = None
        # The parameters that this backward pass has updated, and their gradients' squared norms.
        self._stepped: dict[Tensor, Tensor] = {}
        self.ranks: Ranks | None = _hooks.call("new_ranks") if is_distributed() else None

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, after unscaling and before clipping, on the device."""
        return None if self._status is None else self._status[0]

    @property
    def skipped_steps(self) -> int:
        """How many steps had a non-finite gradient. Reading it waits for the device."""
        return self.skips.total

    # Parameters

    def add_param_group(self, param_group: Group) -> None:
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
        """The gradients' squared norm, in fp64 on the device. It decides clipping and skipping."""
        first = next((p for group in self.param_groups for p in group["params"]), None)
        idle_device = "cpu" if first is None or first.is_meta else first.device
        device = batches[0].device if batches else idle_device
        if self.ranks:
            return self.ranks.squared_norm(batches, torch.device(device))
        total = torch.zeros((), dtype=torch.float64, device=device)
        for batch in batches:
            batch.add_squared_norm(total)
        return total

    @never_compiled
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
        self._status = ops.compute_step_status(
            total,
            self.skips.counts(total.device),
            math.inf if max_norm is None else max_norm,
            *scaler,
        )
        for batch in batches:
            self._update(batch, self._status)
        for batch in batches:
            if isinstance(scale, Tensor):
                batch.unscale(scale)
            members = batch.members
            if _listens(members.group) and not members.scaled:  # no hook saw these gradients
                self._listen(members.group)
        self.skips.report(with_scaler=overflow is not None)

    @never_compiled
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
        self._update(batch, ops.compute_step_status(total, None, math.inf, None, None))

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
