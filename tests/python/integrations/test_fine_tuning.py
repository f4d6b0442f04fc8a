"""ottava train --model."""

import json
import os
import re
import sys
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

from limits import files_up_to
from ottava.tools.cli import main
from reference import assert_identical


@pytest.fixture
def tune(text_file, tmp_path, device, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model, *flags):
        common = ["--data", text_file, "--context", 16, "--steps", 6, "--device", device]
        return main([str(word) for word in ("train", "--model", model, *common, *flags)])

    return run


def weights_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt2", []),
        ("llama", ["--recipe", "delayed", "--weights", "cached"]),
        (
            "qwen3-moe",
            [
                "--weights",
                "packed",
                "--quant-states",
                "fp8",
                "--quant-grads",
                "--dtype",
                "bfloat16",
            ],
        ),
    ],
)
def test_plain_transformers_loads_the_tuned_model(name, flags, saved, tune, text_file, tmp_path):
    source, output = saved(name), tmp_path / f"{name}-tuned"
    assert tune(source, "--lr", 0.005, "--compare", "--log", "log.jsonl", *flags) == 0
    last = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])
    assert last["validation_loss"] == pytest.approx(last["twin_validation_loss"], rel=0.01)
    assert weights_in(output).keys() == weights_in(source).keys()

    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    tokens = tokenizer(text_file.read_text()[:45], return_tensors="pt").input_ids
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss
        for folder in (source, output)
    )
    assert after < before - 0.2


def test_the_losses_before_and_as_saved_are_plain_transformers(
    saved, tune, text_file, tmp_path, capsys
):
    source = saved("llama")
    text_file.write_text(text_file.read_text()[:40])  # two windows, and the second is held out
    assert tune(source, "--lr", 0.005, "--dtype", "float32", "--weights", "packed") == 0
    shown = dict(re.findall(r"(?m)^(.*?) +validation loss (\S+)", capsys.readouterr().out))
    assert list(shown) == ["before training", "tensorwise", "as saved"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(text_file.read_text(), return_tensors="pt").input_ids[:, 16:33]
    for label, folder in (("before training", source), ("as saved", tmp_path / "llama-tuned")):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        expected = model(tokens, labels=tokens).loss.item()
        assert float(shown[label]) == pytest.approx(expected, abs=1e-4)


def test_a_full_disk_gets_one_line_and_the_checkpoint_gives_the_model(
    saved, tune, tmp_path, capsys, monkeypatch
):
    source = saved("llama")
    assert tune(source, "--output", "whole", "--save", "run.pt") == 0
    before, flags = set(tmp_path.iterdir()), ("--output", "again", "--resume", "run.pt")
    with files_up_to(10_000):
        assert tune(source, *flags) == 2
    assert f"cannot write {tmp_path / 'again'}" in capsys.readouterr().err.splitlines()[-1]
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=10**9, free=10_000))
        assert tune(source) == 2
    assert "free: choose another --output" in capsys.readouterr().err.splitlines()[-1]
    assert set(tmp_path.iterdir()) == before
    assert tune(source, *flags) == 0
    assert_identical(weights_in(tmp_path / "again"), weights_in(tmp_path / "whole"))


def test_a_resumed_run_draws_the_same_dropout(saved, tune, tmp_path, device):
    source = saved("gpt2")
    assert tune(source, "--output", "whole") == 0
    assert tune(source, "--output", "resumed", "--stop-at", 3, "--save", "run.pt") == 0
    assert not (tmp_path / "resumed").exists()
    assert tune(source, "--output", "resumed", "--resume", "run.pt") == 0
    compare = assert_identical if device.type == "cpu" else torch.testing.assert_close
    compare(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("bert", [], "needs a causal language model, not bert"),
        ("t5", [], "needs a causal language model, not t5"),
        ("gpt2", ["--context", 65], "64 positions"),
        ("llama", ["--context", 2000], "is too short"),
        ("llama", ["--width", 64], "cannot go with --model"),
        ("llama", ["--output", "llama"], "exists: choose another --output"),
        ("llama", ["--output", "out", "--log", "out/log"], "is inside --output"),
        ("llama", ["--output", os.fsdecode(b"caf\xe9")], "needs a UTF-8 name"),
        ("llama", ["--log", "llama/config.json"], "would overwrite"),
        ("llama", ["--stop-at", 2], "needs --save"),
    ],
)
def test_refusals(name, flags, message, saved, tune, capsys):
    assert tune(saved(name), *flags) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("config.json", "cannot load"),
        ("model.safetensors", "cannot load"),
        ("tokenizer*", "tokenizer"),
    ],
)
def test_an_incomplete_folder(name, damage, message, saved, tune, capsys):
    source = saved(name)
    for path in source.glob(damage):
        path.unlink()
    assert tune(source) == 2
    assert message in capsys.readouterr().err.splitlines()[-1].replace(str(source), "")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks 9 of its weights, such as model.layers.2."),
        ({"intermediate_size": 64}, "as (32, 48), but its config.json says (32, 64)"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"model_type": "marian", "is_encoder_decoder": True}, "causal language model, not marian"),
    ],
)
def test_a_configuration_that_does_not_fit(change, message, saved, tune, capsys):
    config = saved("llama") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert tune(config.parent) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "part"), [("tokenizer.json", "tokenizer"), ("pytorch_model.bin", "weights")]
)
def test_a_file_with_other_contents(file, part, saved, tune, capsys):
    source = saved("llama")
    (source / "model.safetensors").unlink()
    (source / file).write_text("{}")
    assert tune(source) == 2
    assert f"cannot load the {part} of" in capsys.readouterr().err.splitlines()[-1]


def test_a_missing_folder_or_package(saved, tune, capsys, monkeypatch):
    assert tune("./nowhere") == 2
    assert "./nowhere is not a folder" in capsys.readouterr().err
    source = saved("gpt2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert tune(source) == 2
    assert "pip install transformers" in capsys.readouterr().err
