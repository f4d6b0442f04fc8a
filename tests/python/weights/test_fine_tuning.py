"""Where bf16 weights stall, packed ones learn as fp32 ones do. -s shows the figures."""

import copy
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import ottava

TEXT = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().lower().split())
CONTEXT = 4


def windows(text, device):
    return torch.tensor(list(text.encode()), device=device).unfold(0, CONTEXT + 1, 1)


def loss(model, data):
    return cross_entropy(model(data[:, :-1]).float(), data[:, -1])


def train(model, optimizer, data, steps):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        loss(model, data[torch.randint(len(data), (64,), generator=generator)]).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_packed_weights_keep_the_progress_that_bf16_loses(device):
    base = nn.Sequential(
        nn.Embedding(128, 16), nn.Flatten(), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128)
    ).to(device)
    train(base, torch.optim.AdamW(base.parameters(), 1e-2), windows(TEXT, device), 200)
    base.bfloat16()[0].requires_grad_(False)
    backwards = windows(TEXT[::-1], device)
    held_out, data = backwards[:1500], backwards[1500:]

    def progress(model, optimizer):
        """Measured in fp32 on the saved weights, so that only what they learnt counts."""
        train(model, optimizer(model[1:].parameters(), 2e-5), data, 400)
        before, after = copy.deepcopy(base).float(), copy.deepcopy(base).float()
        after.load_state_dict(model.state_dict())
        return (loss(before, held_out) - loss(after, held_out)).item()

    fp32 = progress(copy.deepcopy(base).float(), torch.optim.AdamW)
    bf16 = progress(copy.deepcopy(base), torch.optim.AdamW)
    packed = progress(ottava.convert(copy.deepcopy(base), weights="packed"), ottava.optim.AdamW)
    print(f"loss fell by {fp32:.4f} in fp32, {bf16:.4f} in bf16 and {packed:.4f} packed")
    assert bf16 < 0.5 * fp32
    assert packed > 0.95 * fp32
