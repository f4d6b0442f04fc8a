import importlib
import json
import sys
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

import ottava
from ottava.tools.bench import harness
from ottava.tools.bench.case import Case, Options, Shape, Unavailable
from ottava.tools.bench.kernels import outside_products
from ottava.tools.bench.suites import cast, layer
from ottava.tools.cli import main, modules_in

QUICK = Options(torch.device("cpu"), torch.float32, ("tensorwise",), quick=True)


@pytest.fixture
def bench(tmp_path):
    def run(line, status=0):
        path = tmp_path / "bench.json"
        assert main(["bench", "--quick", "--json", str(path), *line.split()]) == status
        return json.loads(path.read_text())["rows"]

    return run


@pytest.fixture
def clock(monkeypatch):
    """A clock that only jobs move, and a microsecond for each reading."""
    state = SimpleNamespace(now=0.0, calls=[])

    def read():
        state.now += 1e-6
        return state.now

    def taking(seconds):
        def job():
            state.now += seconds
            state.calls.append(seconds)

        return job

    state.taking = taking
    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=read))
    return state


def test_a_profile_tells_the_products_from_the_rest(bench, device):
    (row,) = bench(f"layer --recipe tensorwise --column bf16 --profile --device {device}")
    kernels = row["kernels"]["bf16"]
    assert list(kernels.values()) == sorted(kernels.values(), reverse=True)
    assert 0 <= outside_products(kernels) < sum(kernels.values())


def test_jobs_take_turns_and_get_their_own_time(clock):
    seconds = harness.interleave({"a": clock.taking(0.001), "b": clock.taking(0.02)}, QUICK)
    assert seconds == pytest.approx({"a": 0.001, "b": 0.02}, rel=1e-3)
    assert len(list(groupby(clock.calls))) >= 6


def test_set_up_is_untimed_and_the_floor_includes_the_products(clock):
    def slow_to_start():
        clock.now += 100
        return clock.taking(0.03)

    case = Case("case", {"ottava": slow_to_start}, 64, lambda: clock.taking(0.01))
    result = harness.measure(case, QUICK)
    assert result.seconds == pytest.approx({"ottava": 0.03}, rel=1e-3)
    assert result.floor_seconds == pytest.approx(0.01, rel=1e-3)


def test_a_peer_that_cannot_run_is_reported_and_fails_nothing():
    def absent():
        raise Unavailable("no such recipe")

    contenders = {
        "ottava": lambda: int,
        "absent": absent,
        "missing": lambda: importlib.import_module("no_such_peer.kernels"),
        "broken": lambda: lambda: 1 / 0,
        "unwanted": lambda: int,
    }
    result = harness.measure(Case("case", contenders, 64), QUICK, skip=["unw*"])
    assert list(result.seconds) == ["ottava"]
    assert not result.failed
    assert result.missing == {
        "absent": "no such recipe",
        "missing": "no_such_peer is not installed",
        "broken": "cannot run: ZeroDivisionError: division by zero",
        "unwanted": "skipped",
    }


def test_a_fault_of_ours_fails_the_command_after_the_other_rows(bench, monkeypatch):
    monkeypatch.setattr(ottava, "quantize", lambda *args, **kwargs: 1 / 0)
    rows = bench("cast layer --recipe tensorwise --skip torchao", status=1)
    assert {row["suite"]: row["failed"] for row in rows} == {"cast": True, "layer": False}


@pytest.mark.parametrize("suite", modules_in("ottava.tools.bench.suites"))
def test_every_suite_runs(suite, bench, device, capsys):
    rows = bench(f"{suite} --device {device}")
    table = capsys.readouterr().out
    assert rows
    for row in rows:
        assert row["name"] in table
        assert row["floor_seconds"] > 0
        assert row["seconds"]
        assert all(reason in table for reason in row["missing"].values())


def test_shapes_go_to_the_suites_that_they_fit(bench):
    rows = bench("cast layer --recipe mxfp8 --skip torchao --shape 3x5:sliced --shape 7x3x5")
    assert {(row["suite"], row["shape"], row["name"].split()[0]) for row in rows} == {
        ("cast", "3x5:sliced", "mxfp8"),
        ("layer", "7x3x5", "mxfp8"),
    }


def test_torchao_is_optional(bench, monkeypatch):
    for name in {"torchao", *(name for name in sys.modules if name.startswith("torchao."))}:
        monkeypatch.setitem(sys.modules, name, None)
    (row,) = bench("layer --recipe tensorwise")
    assert row["missing"]["torchao"] == "torchao is not installed"


@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "mxfp8"])
def test_the_layers_being_compared_do_the_same_work(name, device):
    pytest.importorskip("torchao")
    options = Options(device, torch.bfloat16, (name,), quick=True)
    (case,) = layer.cases(Shape((64, 32, 96)), options)

    def gradients(contender):
        torch.manual_seed(0)
        return [gradient.float() for gradient in case.contenders[contender]()()]

    for contender in ("ottava", "torchao"):
        for found, exact in zip(gradients(contender), gradients("bf16"), strict=True):
            assert 0.01 < (found - exact).norm() / exact.norm() < 0.08


def test_strided_inputs_are_strided():
    assert QUICK.random(3, 5, "transposed").stride() == (1, 3)
    assert QUICK.random(3, 5, "sliced").stride() == (10, 1)


def test_a_casts_floor_counts_one_read_and_each_write():
    assert [case.bytes_moved for case in cast.cases(Shape((10, 10)), QUICK)] == [500, 600]


@pytest.mark.parametrize(
    ("line", "cause"), [("nothing", "no suite 'nothing'"), ("cast --shape 2x2x2", "fits no suite")]
)
def test_a_choice_that_selects_nothing_is_refused(line, cause, refusal):
    assert cause in refusal("bench", *line.split())
