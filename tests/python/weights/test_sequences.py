"""Whatever users do to a model and its optimizer, it ends no worse than an unconverted twin.

Each action is also done in fp32, whose change is the truth. Sizes are so small that bf16 loses most
of them, and any bias in a rounding shows.
"""

import copy
import io
import random

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

import ottava
from reference import error, share

SIDE = 128


class Run:
    """A model and its optimizer, with a method for each thing that users do to them."""

    def __init__(self, start, dtype, recipe=None, mode=None):
        self.dtype, self.recipe, self.mode = dtype, recipe, mode
        self.model = self.build(start)
        self.restart(None)

    def build(self, values):
        model = nn.Sequential(nn.Linear(SIDE, SIDE, False, values.device, self.dtype))
        model[0].weight.data.copy_(values)
        return ottava.convert(model, self.recipe, weights=self.mode) if self.mode else model

    @property
    def weight(self):
        return self.model[0].weight

    def stored(self):
        return self.model.state_dict()["0.weight"].float().clone()

    def restart(self, _):
        module = ottava.optim if self.mode else torch.optim
        self.optimizer = module.AdamW(self.model.parameters(), 2e-5, weight_decay=0)

    def step(self, t):
        self.model.requires_grad_()
        for _ in range(3):
            self.weight.grad = t.sign().to(self.dtype)
            self.optimizer.step()

    def step_aside(self, t):
        kept = self.weight.data.clone()
        self.weight.data += 0.001 * t
        self.weight.data = kept
        self.step(t)

    def arithmetic(self, t):
        self.weight.data.mul_(0.999).add_(t, alpha=1e-4)

    def through_a_view(self, t):
        self.weight.data.T[::2] -= 1e-4 * t[::2]

    def through_a_copy(self, t):
        copy.copy(self.weight).data.add_(t, alpha=1e-4)

    def through_the_state_dict(self, t):
        self.model.state_dict()["0.weight"].add_(t, alpha=1e-4)

    def initialise(self, t):
        torch.manual_seed(0)
        nn.init.trunc_normal_(self.weight, std=0.02, a=-0.04, b=0.04)
        assert self.stored().std().item() == pytest.approx(0.0176, rel=0.05)
        self.weight.data.copy_(0.02 * t.bfloat16())

    def average(self, t):
        average = AveragedModel(self.model, avg_fn=get_ema_avg_fn(0.999))
        average.update_parameters(self.model)
        other = self.build(self.stored() + 0.02 * t)
        for _ in range(5):
            average.update_parameters(other)
        self.model.load_state_dict(average.module.state_dict())

    def merge(self, t):
        self.weight.data += 2e-5 * t[:, :4] @ t[:4]

    def merge_and_unmerge(self, t):
        delta = 1e-3 * t[:, :4] @ t[:4]
        self.weight.data += delta
        self.weight.data -= delta.to(self.dtype)

    def freeze(self, _):
        self.model.requires_grad_(False)

    def convert_again(self, _):
        if self.mode:
            ottava.convert(self.model, self.recipe, weights=self.mode)

    def deepcopy(self, _):
        self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))

    def pickle(self, _):
        self.model, self.optimizer = reloaded((self.model, self.optimizer))

    def resume(self, t):
        weights = safetensors.torch.save(self.model.state_dict())
        moments = reloaded(self.optimizer.state_dict())
        self.model = self.build(0.02 * t)
        self.model.load_state_dict(safetensors.torch.load(weights))
        self.restart(None)
        self.optimizer.load_state_dict(moments)

    def assign(self, _):
        self.model.load_state_dict(reloaded(self.model.state_dict()), assign=True)
        self.restart(None)


ACTIONS = [
    name
    for name, member in vars(Run).items()
    if callable(member) and name not in ("__init__", "build", "stored")
]


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ottava.weights.MODES)
@pytest.mark.parametrize("seed", range(len(ottava.RECIPES)))
def test_random_sequences(device, seed, mode, dtype):
    choose, eye = random.Random(seed), torch.eye(SIDE, device=device, dtype=dtype)
    torch.manual_seed(seed)
    start = (0.02 * torch.randn(SIDE, SIDE, device=device)).bfloat16()
    ours, twin = Run(start, dtype, ottava.RECIPES[seed], mode), Run(start, dtype)
    truth, done = Run(start, torch.float32), []
    for _ in range(60):
        done.append(action := choose.choice(ACTIONS))
        t = torch.randn(SIDE, SIDE, device=device)
        before = [run.stored() for run in (ours, twin, truth)]
        for run in (ours, twin, truth):
            getattr(run, action)(t)
        after = [run.stored() for run in (ours, twin, truth)]
        change, twins, true = (new - old for new, old in zip(after, before, strict=True))

        if action == "convert_again" and mode == "packed" and not ours.weight.requires_grad:
            assert error(after[0], before[0]) < 0.04, done
        elif action == "initialise":
            assert error(after[0], after[2]) <= error(after[1], after[2]) + 2**-11, done
        elif action in ("merge_and_unmerge", "freeze", "convert_again") or not true.any():
            assert change.norm() <= 2 * twins.norm() + 2**-11 * after[0].norm(), done
            assert action == "merge_and_unmerge" or not change.any(), done
        else:
            assert abs(share(change, true) - 1) <= abs(share(twins, true) - 1) + 0.15, done
            assert (change - true).norm() <= 2**-7 * after[0].norm(), done
        assert error(ours.model(eye).T, after[0]) < 0.045, done
        for run in (twin, truth):  # so that each action is judged alone
            run.weight.data.copy_(after[0])
