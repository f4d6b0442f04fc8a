import html
import os
import re
import shlex
import sys
from functools import partial
from itertools import accumulate, chain, repeat
from pathlib import Path
from types import SimpleNamespace

import pytest

from ottava.checking import report
from ottava.tools.cli import main
from ottava.tools.train import loop, outcome


def row(page, title):
    line = next(line for line in page.splitlines() if title in line and "<td" in line)
    return re.findall(r'class="number">([^<]*)</td>', line)


def test_the_page_sets_the_run_beside_its_twin(train, device, capsys):
    last = train("--compare", "--device", device, "--quant-states", "fp8", "--width", 128)[-1]
    assert "compare-1.html" in capsys.readouterr().out
    page = Path("compare-1.html").read_text(encoding="utf-8")

    losses = [f"{last[key]:.4f}" for key in ("validation_loss", "twin_validation_loss")]
    assert row(page, "Validation loss")[:2] == losses
    parameters = 13 * 128**2 + 2 * 256 * 128 + 3 * 128
    assert row(page, "weights, MB") == [f"{4e-6 * parameters:.2f}"] * 2 + ["+0%"]
    assert row(page, "optimizer states")[1:] == [f"{8e-6 * parameters:.2f}", "-74%"]
    assert row(page, "saved activations")[2].startswith("-")
    assert page.count("<svg") == 2
    assert "blocks.0.mlp.down_proj" in page
    assert not re.search(r'(src|href)="[^#]', page)


def test_the_flags_on_the_page_repeat_the_run(train):
    Path("a <b>'s.txt").write_text("more text " * 50)
    train("--compare", "--quant-grads", "--data", "a <b>'s.txt")
    first = Path("compare-1.html").read_text("utf-8")
    flags = shlex.split(html.unescape(" ".join(re.findall("<code>([^<]*)</code>", first))))
    assert main(["train", "--compare", *flags]) == 0
    second = Path("compare-2.html").read_text("utf-8")
    for title in ("Validation loss", "gradients, MB"):
        assert row(second, title) == row(first, title)


def test_advice_comes_before_the_plots_and_the_long_tables(train, monkeypatch):
    monkeypatch.setattr(report, "NOTABLE_PRODUCT_ERROR", 0)
    train("--compare")
    before, _, after = Path("compare-1.html").read_text("utf-8").rpartition("<svg")
    assert "high_precision_weight_grad=True" in before
    assert "high_precision_weight_grad=True" not in after


def test_an_earlier_page_is_kept_and_a_resumed_run_has_one(train):
    Path("compare-1.html").write_text("mine")
    train("--save", "run.pt", "--stop-at", 5, "--recipe", "none")
    train("--compare", "--resume", "run.pt", "--recipe", "none")
    assert Path("compare-1.html").read_text() == "mine"
    assert Path("compare-2.html").read_text(encoding="utf-8").count("<svg") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--page a.html", "needs --compare"),
        ("--compare --page text.txt", "would overwrite"),
        ("--compare --page a --log a", "would overwrite"),
        ("--compare --page .", "is a folder"),
        ("--compare --data .", "give --page another place"),
    ],
)
def test_a_page_that_cannot_be_written_is_refused_first(tiny_flags, refusal, flags, cause):
    assert cause in refusal("train", *tiny_flags, *flags.split())


def test_a_run_that_fails_its_check_still_gets_its_page(train, monkeypatch, capsys):
    monkeypatch.setattr(outcome, "check", partial(outcome.check, tolerance=0))
    train("--compare")
    assert "The check failed at layer blocks.0" in capsys.readouterr().err
    assert "The check failed at layer blocks.0" in Path("compare-1.html").read_text("utf-8")


def test_a_read_only_folder_is_refused_before_training(tiny_flags, refusal, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root writes anywhere
    assert "give --page another place" in refusal("train", *tiny_flags, "--compare")


def test_the_twin_does_not_pay_for_the_process_warming_up(train, monkeypatch):
    clock = accumulate(chain([0, 100], repeat(1)))
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    train("--compare", "--device", "cpu")
    page = Path("compare-1.html").read_text("utf-8")
    assert row(page, "Speed") == ["64", "64", "+0%"]
    assert "not its speed" in page


def test_without_matplotlib_it_is_refused_before_training(tiny_flags, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "ottava[plot]" in refusal("train", *tiny_flags, "--compare")
