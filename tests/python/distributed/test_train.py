import argparse
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.run import parse_args

from distributed import ranks
from distributed.ranks import on_ranks
from ottava.distributed.checkpoint.folder import read_extra
from ottava.tools.cli import main
from ottava.tools.cli.commands.train import configure
from ottava.tools.train import parallel

TINY = "--width 32 --layers 1 --context 16 --batch 6 --accumulate 2 --steps 20 --dtype float32"


def status(device, folder, flags):
    arguments = [*TINY.split(), "--data", folder / "text.txt", "--device", device.type]
    return main(["train", *map(str, arguments), *flags.format(folder).split()])


def train(device, folder, flags):
    assert status(device, folder, flags) == 0


def losses(path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return torch.tensor([record["loss"] for record in records] + [records[-1]["validation_loss"]])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(str(n * n % 97) for n in range(800)))
    return tmp_path


@pytest.mark.parametrize(
    ("size", "how", "flags"),
    [
        (2, "", "--recipe none"),
        (3, "--parallel zero", "--recipe delayed --quant-states fp8 --quant-grads"),
        (3, "--parallel fsdp", "--recipe mxfp8 --weights cached"),
        (2, "--tensor-parallel 2", "--recipe none"),
        (4, "--tensor-parallel 2", "--weights cached --quant-grads --dtype mixed"),
    ],
)
def test_a_run_on_many_ranks_tracks_one_process(device, folder, size, how, flags):
    train(device, folder, flags + " --log {0}/one")
    flags += f" {how} --log-file {{0}}/many"
    ranks.run(size, train, device=device, folder=folder, flags=flags)
    expected = losses(folder / "one")
    assert expected[-1] < 0.8 * expected[0]
    rtol = 1e-4 if "none" in flags else 0.01
    torch.testing.assert_close(losses(folder / "many"), expected, rtol=rtol, atol=0)


def test_a_run_resumes_on_other_ranks_and_in_one_process(device, folder):
    flags = "--weights cached --quant-states fp8 --log {0}/log --save {0}/run"
    arguments = {"device": device, "folder": folder}
    ranks.run(2, train, **arguments, flags=flags + " --parallel fsdp --stop-at 6")
    ranks.run(3, train, **arguments, flags=flags + " --resume {0}/run --stop-at 12")
    train(device, folder, flags + " --resume {0}/run")
    train(device, folder, "--weights cached --quant-states fp8 --log {0}/one")
    torch.testing.assert_close(losses(folder / "log"), losses(folder / "one"), rtol=0.01, atol=0)


@on_ranks(2)
def test_a_signal_to_one_rank_makes_all_save_the_same_step(device, folder):
    def step(trainer, windows, real=parallel.ParallelTrainer.step):
        if trainer.steps_done == 2 and torch.distributed.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return real(trainer, windows)

    flags = "--parallel fsdp --save {0}/run"
    with mock.patch.object(parallel.ParallelTrainer, "step", step):
        assert status(device, folder, flags) == 128 + signal.SIGTERM
    assert read_extra(folder / "run")["step"] == 3


@on_ranks(2)
def test_ranks_that_read_different_text_are_refused(device, folder):
    own = folder / f"{torch.distributed.get_rank()}.txt"
    own.write_text(own.name)
    assert status(device, folder, f"--data {own}") == 2


@on_ranks(2)
def test_what_the_ranks_cannot_share_is_refused(device, folder):
    for flags in (
        "--batch 3",
        "--tensor-parallel 3",
        "--tensor-parallel 2 --context 15",
        "--tensor-parallel 2 --parallel ddp",
        "--parallel fsdp --weights packed",
        "--compare",
        "--resume {0}/text.txt",
    ):
        assert status(device, folder, flags) == 2


def test_the_flags_need_torchrun(device, folder, capsys):
    assert status(device, folder, "--parallel fsdp") == 2
    assert "need torchrun" in capsys.readouterr().err


def test_a_rank_that_fails_waits_for_no_other():
    arguments = argparse.Namespace(device=torch.device("cpu"), parallel=None, tensor_parallel=1)
    with mock.patch.object(parallel, "dist") as dist:
        dist.is_initialized.return_value = False
        with pytest.raises(MemoryError), parallel.joined(arguments):
            raise MemoryError
        assert (dist.barrier.call_count, dist.destroy_process_group.call_count) == (0, 0)
        with parallel.joined(arguments):
            pass
        assert (dist.barrier.call_count, dist.destroy_process_group.call_count) == (1, 1)


def test_torchrun_launches_a_run_that_tracks_one_process(device, folder):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = "--weights cached --quant-grads --log-file {0}/"
    command = (
        "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 "
        f"--master-addr 127.0.0.1 --master-port {port} -m ottava train {TINY} "
        f"--device {device.type} --data {{0}}/text.txt --parallel fsdp --save {{0}}/run {flags}many"
    )
    with subprocess.Popen(
        [sys.executable, *(word.format(folder) for word in command.split())],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    ) as launcher:
        try:
            assert launcher.wait(ranks.TIME_OUT) == 0
        finally:
            launcher.terminate()  # unlike a kill, this lets it end its ranks
    train(device, folder, flags + "one")
    torch.testing.assert_close(losses(folder / "many"), losses(folder / "one"), rtol=0.01, atol=0)
    assert (folder / "run" / "save-1" / ".metadata").is_file()


def test_torchrun_passes_on_every_flag():
    parser = argparse.ArgumentParser(add_help=False)
    configure(parser)
    flags = [action.option_strings[-1] for action in parser._actions]
    launch = parse_args(["--nproc-per-node", "2", "-m", "ottava", "train", *flags])
    assert launch.training_script_args == ["train", *flags]


@on_ranks(2)
def test_the_example_learns_and_resumes(device, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "fsdp2.py"))
    first, second = (example["train"](tmp_path / "run", device) for _ in range(2))
    assert second < 0.8 * first
