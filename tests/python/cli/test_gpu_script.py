"""scripts/gpu and scripts/report."""

import json
import runpy
import sys
import time
from pathlib import Path

import pytest

from ottava.cli import main as ottava_main

SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.fixture(scope="module")
def runner():
    return runpy.run_path(str(SCRIPTS / "gpu"))


@pytest.fixture(scope="module")
def report():
    return runpy.run_path(str(SCRIPTS / "report"))["main"]


def test_stages_go_on_past_failures_and_leave_nothing_running(runner, tmp_path):
    def stage(name, seconds, *command):
        return runner["Stage"](name, "checks", seconds, command)

    late = tmp_path / "late"
    lingering = f"import time; time.sleep(2); open({str(late)!r}, 'w')"
    session = runner["Session"](tmp_path / "out.json", 60, 1.0, False)
    start = time.monotonic()
    session.run(
        [
            stage("hangs", 0.3, "sh", "-c", '"$@"; true', "sh", sys.executable, "-Sc", lingering),
            stage("fails", 30, "sh", "-c", "echo why; exit 3"),
            stage("absent", 30, "no-such-program"),
        ]
    )
    session.run([stage("passes", 30, "true")])
    session.deadline = time.monotonic()
    session.run([stage("too late", 30, "true")])

    stages = {s["name"]: s for s in json.loads(session.path.read_text())["stages"]}
    assert {name: stage["status"] for name, stage in stages.items()} == {
        "hangs": "out of time",
        "fails": "failed",
        "absent": "skipped",
        "passes": "passed",
        "too late": "out of time",
    }
    assert stages["fails"]["log"] == "why\n"
    time.sleep(max(start + 2.5 - time.monotonic(), 0))
    assert not late.exists()


@pytest.mark.parametrize("table", ["cpu", "cuda"], ids=["host", "card"])
def test_every_benchmark_stage_selects_something(runner, table):
    for stage in runner["benchmark_stages"](table, True):
        arguments = ["cpu" if word == "cuda" else word for word in stage.command[3:]]
        assert ottava_main([*arguments, "--skip", "*"]) == 0, stage.name


def test_a_stage_that_does_not_exist_is_refused(runner, capsys):
    with pytest.raises(SystemExit):
        runner["main"](["--only", "nothing"])
    assert "--only nothing matches no stage" in capsys.readouterr().err


def write_results(path, seconds, hardware="a card"):
    row = {"suite": "layer", "shape": "8x8x8", "peak_bytes": {}, "floor_seconds": 0.001}
    rows = [
        row | {"name": "near", "seconds": {"ottava": 0.0011}, "missing": {"bf16": "skipped"}},
        row | {"name": "far", "seconds": seconds, "missing": {"torchao": "not installed"}},
        row | {"name": "broken", "seconds": {"bf16": 1.0}, "missing": {"ottava": "cannot run"}},
    ]
    machine = {"hardware": hardware, "threads": 2, "versions": {}}
    path.write_text(json.dumps({"version": 1, "machine": machine, "rows": rows}))
    return str(path)


def test_a_row_stands_beside_its_fastest_peer_and_its_floor(report, tmp_path, capsys):
    replaced = write_results(tmp_path / "first.json", {"ottava": 7.0})
    seconds = {"ottava": 0.005, "ottava cached": 0.004, "slow": 0.02, "bf16": 0.006}
    assert report([replaced, write_results(tmp_path / "b.json", seconds), "--plot", "p.png"]) == 0
    timings, rest = capsys.readouterr().out.split("Furthest from the floor")
    assert "| 5.00 ms | 4.00 ms | 20.0 ms | 6.00 ms | 1.50× bf16 | 1.00 ms | 4.00× |" in timings
    assert "7.00 s" not in timings
    assert rest.index("| far |") < rest.index("| near |")
    assert rest.endswith("- layer, torchao: `not installed`\n- layer, ottava: `cannot run`\n")
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_the_headline_needs_a_step_and_layers(report, tmp_path, capsys):
    path = Path(write_results(tmp_path / "a.json", {"ottava": 1.0}))
    with pytest.raises(SystemExit):
        report([str(path), "--headline", "h.png"])
    assert "needs the stages" in capsys.readouterr().err

    results = json.loads(path.read_text())
    row = results["rows"][0] | {"seconds": {"ottava": 1.0, "bf16": 1.5}}
    results["rows"] = [row, row | {"stage": "compiled step"}]
    path.write_text(json.dumps(results))
    assert report([str(path), "--headline", "h.png"]) == 0
    assert Path("h.png").read_bytes().startswith(b"\x89PNG")


def test_figures_of_two_machines_are_not_mixed(report, tmp_path, capsys):
    files = [write_results(tmp_path / name, {"ottava": 1.0}, name) for name in ("one", "other")]
    with pytest.raises(SystemExit):
        report(files)
    assert "different hardware" in capsys.readouterr().err
