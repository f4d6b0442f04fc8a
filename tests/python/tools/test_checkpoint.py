import os
import signal
import subprocess
import sys

import pytest
import torch

from limits import files_up_to
from ottava.tools.cli import main
from ottava.tools.train.trainer import Trainer

KILLED_IN_SECOND_SAVE = """
import os, signal, sys, torch
from ottava.tools.cli import main

def save(state, file, real=torch.save):
    real(state, file)
    if state["step"] == 4:
        file.file.truncate(1000)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save
main(sys.argv[1:])
"""


@pytest.fixture
def saved(train, tmp_path):
    """A checkpoint from half-way through the tiny run."""
    path = tmp_path / "run.pt"
    train("--stop-at", 3, "--save", path)
    return path


def without_validation(records):
    return [(record["step"], record["loss"]) for record in records]


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe none",
        "--recipe delayed --accumulate 2",
        "--recipe mxfp8 --compare",
        "--weights packed --quant-states fp8 --dtype bfloat16",
        "--weights cached --quant-states hif8 --quant-grads --accumulate 2",
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(flags, train, tmp_path):
    flags = ["--device", "cpu", *flags.split()]
    whole, broken = tmp_path / "whole.pt", tmp_path / "broken.pt"
    expected = train(*flags, "--save", whole, log="whole.jsonl")
    train(*flags, "--save", broken, "--stop-at", 3)
    records = train(*flags, "--save", broken, "--resume", broken)
    assert without_validation(records) == without_validation(expected)
    assert records[-1] == expected[-1]
    models = (torch.load(path, weights_only=True)["model"] for path in (broken, whole))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_a_kill_during_a_save_leaves_the_last_checkpoint_whole(train, tiny_flags, tmp_path):
    path, log = tmp_path / "run.pt", tmp_path / "log.jsonl"
    flags = ["--device", "cpu", "--save", path, "--save-every", "2"]
    command = [sys.executable, "-c", KILLED_IN_SECOND_SAVE, "train", *tiny_flags, "--log", log]
    assert subprocess.run([*command, *flags], check=False).returncode == -signal.SIGKILL
    assert torch.load(path, weights_only=True)["step"] == 2
    assert train(*flags, "--resume", path) == train("--device", "cpu", log="whole.jsonl")
    assert not list(tmp_path.glob(".*"))


def test_a_run_can_be_extended(train, saved):
    assert [r["step"] for r in train("--resume", saved, "--steps", 9)] == list(range(1, 10))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--width 64", "--width was 32, not 64"),
        ("--recipe hif8", "not hif8"),
        ("--stop-at 3", "already at step 3"),
    ],
)
def test_other_settings_are_refused(flags, cause, saved, tiny_flags, refusal):
    assert cause in refusal("train", *tiny_flags, "--resume", saved, *flags.split())


def test_other_text_is_refused(saved, tiny_flags, text_file, refusal):
    text_file.write_bytes(text_file.read_bytes().upper())
    assert "--data" in refusal("train", *tiny_flags, "--resume", saved)


def flip_a_bit(content):
    at = len(content) // 2
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda c: c[:-500], lambda c: b"", lambda c: c[:30] + b"\xff" + c[31:]]
)
def test_a_damaged_checkpoint_is_refused(damage, saved, tiny_flags, refusal):
    saved.write_bytes(damage(saved.read_bytes()))
    assert "damaged" in refusal("train", *tiny_flags, "--resume", saved)


@pytest.mark.parametrize(
    ("change", "cause"), [({"version": 99}, "later release"), ({"format": "x"}, "not a checkpoint")]
)
def test_another_format_is_refused(change, cause, saved, tiny_flags, refusal):
    torch.save(torch.load(saved, weights_only=True) | change, saved)
    assert cause in refusal("train", *tiny_flags, "--resume", saved)


def test_a_new_run_does_not_replace_a_checkpoint(saved, tiny_flags, refusal):
    before = saved.read_bytes()
    assert "--resume" in refusal("train", *tiny_flags, "--save", saved)
    assert saved.read_bytes() == before


def test_a_record_that_torch_would_skip_is_refused(saved, tiny_flags, refusal):
    content = bytearray(saved.read_bytes())
    content[content.rindex(b"archive/data/0") - 8] ^= 0x10  # the attribute of a folder
    saved.write_bytes(content)
    assert "damaged" in refusal("train", *tiny_flags, "--resume", saved)


def test_a_pipe_is_no_checkpoint(tiny_flags, refusal):
    os.mkfifo("pipe")
    assert "not a checkpoint" in refusal("train", *tiny_flags, "--resume", "pipe")


@pytest.mark.parametrize("flags", ["--log", "--compare --page"])
def test_no_output_replaces_another_runs_checkpoint(flags, saved, tiny_flags, refusal):
    before = saved.read_bytes()
    os.link(saved, "link")
    for name in (saved, "link"):
        assert "would overwrite" in refusal("train", *tiny_flags, *flags.split(), name)
    assert saved.read_bytes() == before


@pytest.mark.parametrize(("row", "value"), [(0, torch.nan), (0, torch.inf), (slice(None), 3e38)])
def test_ruined_weights_do_not_replace_a_checkpoint(row, value, saved, tiny_flags, monkeypatch):
    def step(trainer, windows, real=Trainer.step):
        loss = real(trainer, windows)
        # No text has the byte 0, so no loss shows what its row holds.
        layer = trainer.model.embedding if row == 0 else trainer.model.lm_head
        layer.weight.data[row] = value
        return loss

    monkeypatch.setattr(Trainer, "step", step)
    before = saved.read_bytes()
    assert main(["train", *tiny_flags, *f"--resume {saved} --save {saved} --save-every 1".split()])
    assert saved.read_bytes() == before


def test_a_full_disk_keeps_the_checkpoint(saved, tiny_flags, tmp_path, capsys):
    before = saved.read_bytes()
    with files_up_to(len(before) // 2):
        assert main(["train", *tiny_flags, "--resume", str(saved), "--save", str(saved)]) == 2
    assert f"cannot write {saved}" in capsys.readouterr().err.splitlines()[-1]
    assert saved.read_bytes() == before
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_inside_a_step_saves_that_step(number, train, tiny_flags, monkeypatch):
    def loss(trainer, windows, real=Trainer.loss):
        if trainer.steps_done == 2 and torch.is_grad_enabled():
            signal.raise_signal(number)
            signal.raise_signal(number)  # as when a launcher passes it on
        return real(trainer, windows)

    flags = ["--device", "cpu", "--save", "run.pt"]
    before = signal.signal(number, signal.default_int_handler)  # a shell may have it ignored
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "loss", loss)
            assert main(["train", *tiny_flags, *flags, "--log", "log.jsonl"]) == 128 + number
    finally:
        assert signal.signal(number, before) is signal.default_int_handler
    assert torch.load("run.pt")["step"] == 3
    assert train(*flags, "--resume", "run.pt") == train("--device", "cpu", log="whole.jsonl")
