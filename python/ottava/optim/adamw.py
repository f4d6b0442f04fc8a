"""AdamW: its options, and its state dicts."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ottava._torch.compiler import never_compiled
from ottava._torch.dtensor import local_part
from ottava._torch.optimizers import state_dict_hooks
from ottava.optim import checkpoint, live, options, rule, state
from ottava.optim.base import FusedOptimizer
from ottava.optim.batch import Batch
from ottava.optim.options import Group
from ottava.optim.skips import SkipCounter


class AdamW(FusedOptimizer):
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
    """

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
        super().__init__(params, defaults, capturable)

    def _update(self, batch: Batch, status: Tensor) -> None:
        rule.update(batch, status)

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """Plain tensors and numbers. As with torch's optimizers, the tensors are the live ones."""
        for pre_hook in state_dict_hooks(self, "pre", "state_dict"):
            pre_hook(self)
        saved = self.local_state_dict(portable=True)
        for post_hook in state_dict_hooks(self, "post", "state_dict"):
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
                elif held:  # a shard's moments are already saved under torch's names
                    exported["state"][key]["step"] = held["step"].float()
        return exported

    @never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads ours, with any `states`, or torch.optim.AdamW's. A refusal changes nothing.

        Hyperparameters come from the checkpoint. The options that torch's AdamW lacks stay as
        they are here, and the moments are converted to suit them.
        """
        for pre_hook in state_dict_hooks(self, "pre", "load_state_dict"):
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

        self.skips = SkipCounter(skipped_steps)
        checkpoint.update_groups(self.param_groups, groups)
        self._keeper.load(self, saved)
        for group in self.param_groups:
            self._listen(group)
        for post_hook in state_dict_hooks(self, "post", "load_state_dict"):
            post_hook(self)

    # For ottava.distributed's checkpoints, which hold no second copy of all moments

    def local_state_dict(self, portable: bool = False) -> dict[str, Any]:
        """The live states and groups. A shard's moments are decoded only if `portable`."""
        saved, users = checkpoint.lay_out(self.param_groups, self._keeper.for_saving(self))
        if portable and self.ranks:
            self.ranks.make_portable(saved, self.param_groups)
        for key, entries in users.items():
            saved["state"][key] |= entries
        saved["param_groups"][0]["skipped_steps"] = self.skipped_steps
        return saved

    def check_local_state(self, parameter: Tensor, group: Group, held: dict[str, Any]) -> None:
        """Refuses what `load_local_state` should not take."""
        self._keeper.check(self, [group | {"params": [parameter]}], {parameter: held})

    def load_local_state(self, parameter: Tensor, group: Group, held: dict[str, Any]) -> None:
        """Takes over the state of this rank's part of a parameter, whether ours or torch's."""
        ours, users = checkpoint.split_state(held)
        if users:
            self.state[parameter] = live.ParameterState(checkpoint.moved(users, parameter.device))
        if not state.is_blank(ours):
            self._keeper.adopt(self, parameter, group, ours, set(map(id, ours.values())))
