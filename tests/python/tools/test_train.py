import math

import pytest
import torch

import ottava
from ottava.tools.cli import main
from ottava.tools.train.model import ByteModel
from ottava.tools.train.settings import Settings
from ottava.tools.train.trainer import Trainer


def losses(records, key="loss"):
    return [record[key] for record in records]


def test_every_recipe_learns_and_tracks_its_twin(train, recipe, device):
    records = train(
        "--recipe", recipe, "--device", device, "--steps", 30, "--lr", 0.01, "--compare"
    )
    assert losses(records, "step") == list(range(1, 31))
    assert records[0]["loss"] == pytest.approx(math.log(256), rel=0.1)
    assert losses(records) != losses(records, "twin_loss")
    last = records[-1]
    assert last["validation_loss"] < 2.5
    assert last["validation_loss"] == pytest.approx(last["twin_validation_loss"], rel=0.03)


@pytest.mark.parametrize(
    "flags",
    [
        "--quant-states FP8",
        "--quant-states hif8",
        "--quant-states mxfp8",
        "--quant-grads",
        "--dtype bfloat16",
        "--weights packed",
    ],
)
def test_each_saving_takes_effect_and_tracks_the_run_without_it(flags, train, device):
    common = ("--device", device, "--steps", 30, "--lr", 0.01, "--accumulate", 2)
    lean, plain = train(*common, *flags.split()), train(*common)
    assert losses(lean) != losses(plain)
    assert lean[-1]["validation_loss"] == pytest.approx(plain[-1]["validation_loss"], rel=0.03)


def test_cached_weights_change_no_result(train):
    common = ("--device", "cpu", "--accumulate", 2)
    assert train(*common, "--weights", "cached") == train(*common)


def test_the_twin_is_the_plain_high_precision_run(train):
    cpu = ("--device", "cpu")
    compared = train(*cpu, "--compare", "--recipe", "rowwise")
    assert losses(compared, "twin_loss") == losses(train(*cpu, "--recipe", "none"))
    assert losses(compared) == losses(train(*cpu, "--recipe", "rowwise"))


def test_the_twin_drops_every_saving():
    lean = Settings("mxfp8", "packed", "fp8", "fp16", "bfloat16", width=32)
    twin = Trainer(lean.twin(), torch.device("cpu"))
    assert type(twin.optimizer) is torch.optim.AdamW
    assert {(type(p), p.dtype) for p in twin.model.parameters()} == {
        (torch.nn.Parameter, torch.float32)
    }
    assert not any(isinstance(module, ottava.Linear) for module in twin.model.modules())


def test_all_layers_but_the_head_run_in_fp8_under_torchs_optimizer():
    trainer = Trainer(Settings(width=32), torch.device("cpu"))
    plain = [name for name, m in trainer.model.named_modules() if type(m) is torch.nn.Linear]
    assert plain == ["lm_head"]
    assert type(trainer.optimizer) is torch.optim.AdamW


def test_micro_batches_add_up_to_the_whole_batch(train, device):
    exact = ("--recipe", "none", "--dtype", "float32", "--device", device)
    whole = train(*exact, "--batch", 12)
    parts = train(*exact, "--batch", 4, "--accumulate", 3)
    assert losses(parts) == pytest.approx(losses(whole), rel=1e-5)


def test_the_seed_decides_the_run(train):
    first, again, other = (train("--device", "cpu", "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_model_cannot_see_ahead(device):
    model = ByteModel(width=32, layers=2, heads=2).to(device)
    tokens = torch.randint(255, (2, 10), device=device)
    changed = torch.cat([tokens[:, :6], tokens[:, 6:] + 1], dim=1)
    difference = (model(tokens) - model(changed)).abs().amax(dim=(0, 2))
    assert difference[:6].max() < 1e-6 < difference[6:].min()


@pytest.mark.parametrize("steps", [1, 2, 9, 2000])
def test_the_rate_peaks_at_lr_and_no_step_is_wasted(steps):
    rates = [Settings(steps=steps, lr=0.5).learning_rate(step) for step in range(steps)]
    assert max(rates) == 0.5
    assert 0 < rates[-1] <= 0.6 / steps


def test_the_user_sees_progress_and_both_results(train, capsys):
    last = train("--compare")[-1]
    shown = capsys.readouterr()
    assert "6/6" in shown.err
    assert "tokens/s" in shown.err
    for key in ("validation_loss", "twin_validation_loss"):
        assert f"validation loss {last[key]:.4f}" in shown.out


def test_a_run_that_diverges_stops_and_saves_nothing(tiny_flags, tmp_path, capsys):
    assert main(["train", *tiny_flags, "--lr", "1e30", "--save", str(tmp_path / "run.pt")]) == 2
    assert "lower --lr" in capsys.readouterr().err
    assert not (tmp_path / "run.pt").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--heads 3", "--heads 3"),
        ("--recipe none --weights cached", "needs a recipe"),
        ("--save-every 2", "needs --save"),
        ("--stop-at 7", "past --steps"),
        ("--width 2000000", "memory"),
        ("--batch 1000000000000", "memory"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(flags, cause, tiny_flags, refusal):
    assert cause in refusal("train", *tiny_flags, *flags.split())


@pytest.mark.parametrize("flag", ["--log", "--save"])
def test_an_output_never_overwrites_the_data(flag, tiny_flags, text_file, refusal):
    before = text_file.read_bytes()
    assert str(text_file) in refusal("train", *tiny_flags, flag, text_file)
    assert text_file.read_bytes() == before
