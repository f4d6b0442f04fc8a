"""FP8 training under FSDP2, with a checkpoint that any number of ranks can resume.

torchrun --nproc-per-node 2 examples/fsdp2.py checkpoint-folder
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import ottava
from ottava.distributed import attach, load, save

WIDTH, STEPS = 128, 30


def train(checkpoint: Path, device: torch.device) -> float:
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        for _ in range(2)
    ]
    model = nn.Sequential(*blocks).to(device)

    ottava.convert(model, weights="cached")  # before sharding, so that FSDP2 gathers FP8
    for module in (*blocks, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = ottava.optim.AdamW(model.parameters(), lr=3e-3, grads="fp16", max_grad_norm=1.0)
    attach(model, optimizer)

    first = load(checkpoint, model, optimizer)["step"] if checkpoint.exists() else 0
    for step in range(first, first + STEPS):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        x = torch.randn(64, WIDTH, device=device)
        loss = nn.functional.mse_loss(model(x).float(), x.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    save(checkpoint, model, optimizer, {"step": first + STEPS})
    return loss.item()


if __name__ == "__main__":
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group()
    print(f"rank {dist.get_rank()}: loss {train(Path(sys.argv[1]), device):.3f}")
    dist.destroy_process_group()
