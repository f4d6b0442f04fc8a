"""Writes a small file of every format that the importable ottava stores.

    python tests/python/stored/write.py tests/python/stored/v2

Run it once for each release that changes a format, and never again for a folder that exists. Each
archive also has `expected.pt`, with the same contents as plain tensors.
"""

import json
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard

import ottava
from ottava.optim import AdamW
from ottava.tools.cli import main
from ottava.tools.train.model import Block, rotary_phases

TRAIN = "--data text.txt --width 4 --heads 1 --layers 1 --context 8 --batch 4 --steps 6 --lr 0.03"
TRAIN += " --device cpu --dtype float32 --quant-states fp8"
RUNS = {
    "run.pt": f"{TRAIN} --recipe delayed --weights packed",
    "run": f"{TRAIN} --recipe rowwise --weights cached",
}


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))


def contents(model):
    return {key: value.float().clone() for key, value in model.state_dict().items()}


def take_steps(model, optimizer, *inputs):
    for _ in range(3):
        (model(*inputs).float() - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def optimizers():
    saved, expected = {}, {}
    for states, amsgrad, dtype in [
        ("fp8", False, torch.bfloat16),
        ("fp8", True, torch.float32),
        ("hif8", False, torch.float32),
        ("mxfp8", True, torch.bfloat16),
        ("fp32", False, torch.bfloat16),
    ]:
        name = states + " amsgrad" * amsgrad
        model = nn.Linear(37, 8, dtype=dtype)  # more than one block of moments, and a partial one
        optimizer = AdamW(model.parameters(), 0.01, amsgrad=amsgrad, states=states)
        take_steps(model, optimizer, torch.randn(4, 37, dtype=dtype))
        saved[name] = optimizer.state_dict()
        expected[name] = {"dtype": dtype, "state": optimizer.torch_state_dict()["state"]}
    torch.save(saved, "state_dicts.pt")

    model, x = ottava.convert(mlp().bfloat16(), weights="packed"), torch.randn(4, 8).bfloat16()
    optimizer = AdamW(model.parameters(), 0.01, grads="fp16", max_grad_norm=1.0)
    take_steps(model, optimizer, x)
    torch.save((model, optimizer), "pickled.pt")
    state = optimizer.torch_state_dict()["state"]
    return expected | {"pickled": {"model": contents(model), "state": state, "input": x}}


def tensors():
    x = torch.randn(3, 40)
    saved = {
        "e4m3": ottava.quantize(x),
        "e5m2 rows": ottava.quantize(x, "e5m2", (1, -1)),
        "hif8 tiles": ottava.quantize(x, "hif8", (2, 16)),
        "mx": ottava.quantize(x, "e4m3", (1, 32), "pow2", both_layouts=True),
    }
    torch.save(saved, "tensors.pt")
    return {
        name: (each.format, each.block, each.dequantize(), each.t().dequantize())
        for name, each in saved.items()
    }


def models():
    from transformers.pytorch_utils import Conv1D

    x, convert = torch.randn(6, 8), ottava.convert
    tied = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12, bias=False))
    tied[1].weight = tied[0].weight
    routed = x, torch.randint(2, (6, 1)), torch.rand(6, 1)
    sequence = x[None], rotary_phases(6, 4, x.device)
    cases = {
        "plain": (convert(mlp(), "rowwise"), x),
        "cached": (convert(mlp(), "mxfp8", weights="cached"), x),
        "packed": (convert(mlp().bfloat16(), weights="packed"), x.bfloat16()),
        "frozen": (convert(mlp().requires_grad_(False), "blockwise", weights="packed"), x),
        "delayed": (convert(mlp(), "delayed"), x),
        "fused block": (convert(Block(8, 2).bfloat16().float(), weights="cached"), *sequence),
        "gated mlp": (ottava.fused.GatedMLP(8, 8, norm=ottava.fused.RMSNorm(8)), x),
        "experts": (convert(ottava.experts.Experts(2, 8, 4), weights="packed"), *routed),
        "conv1d": (convert(nn.Sequential(Conv1D(12, 8)), "hif8", weights="packed"), x),
        "tied": (convert(tied, weights="packed"), torch.arange(6)),
    }
    expected = {}
    for name, (model, *inputs) in cases.items():
        if name not in ("frozen", "fused block"):
            take_steps(model, AdamW(model.parameters(), 0.01), *inputs)
        torch.save(model, f"{name}.pt")
        expected[name] = {
            "contents": contents(model),
            "parameters": {
                key: (p.dtype, p.requires_grad, ottava.weights.mode_of(p))
                for key, p in model.named_parameters()
            },
            "inputs": inputs,
            "output": model(*inputs).detach(),
        }
    torch.save(cases["delayed"][0].state_dict(), "delayed state_dict.pt")
    return expected


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    launch += f" --master-addr 127.0.0.1 --master-port {port}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, *launch.split(), *arguments], env=environment, check=True)


def save_shards():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = fully_shard(ottava.convert(mlp(), "delayed", weights="cached"))
    optimizer = AdamW(model.parameters(), 0.01)
    ottava.distributed.attach(model, optimizer)
    take_steps(model, optimizer, torch.randn(4, 8))
    ottava.distributed.save("sharded", model, optimizer, {"step": 3})
    state = {"model": model.state_dict(), "state": optimizer.torch_state_dict()["state"]}
    whole = torch.utils._pytree.tree_map(lambda x: getattr(x, "full_tensor", x.clone)(), state)
    if dist.get_rank() == 0:
        torch.save(whole, "expected.pt")
    dist.barrier()
    dist.destroy_process_group()


def folder():
    torchrun(__file__)
    return torch.load("expected.pt")


def runs():
    Path("text.txt").write_text("the quick brown fox\n" * 20)
    first_half = "--stop-at 3 --save"
    assert main(f"train {RUNS['run.pt']} {first_half} run.pt".split()) == 0
    torchrun(*f"-m ottava train {RUNS['run']} --parallel fsdp {first_half} run".split())
    expected = {}
    for name, flags in RUNS.items():
        assert main(f"train {flags} --resume {name} --log log".split()) == 0
        losses = [json.loads(line)["loss"] for line in Path("log").read_text().splitlines()]
        Path("log").unlink()
        expected[name] = {"flags": flags, "losses": losses}
    expected["run.pt"]["model"] = torch.load("run.pt")["model"]
    dcp_to_torch_save("run/save-1", "flat.pt")
    flat = torch.load("flat.pt").items()
    Path("flat.pt").unlink()
    expected["run"]["model"] = {k[len("model.") :]: v for k, v in flat if k.startswith("model.")}
    return expected


def anonymous(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def write_all(destination):
    destination.mkdir()
    for write in (optimizers, tensors, models, folder, runs):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            torch.manual_seed(0)
            torch.save(write(), "expected.pt")
            with tarfile.open(destination / f"{write.__name__}.tar.xz", "w:xz") as archive:
                archive.add(".", filter=anonymous)


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        save_shards()
    else:
        write_all(Path(sys.argv[1]).resolve())
