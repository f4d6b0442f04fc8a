"""scripts/gpu and scripts/report."""

import json
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ottava.tools.cli import main as ottava_main

SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.fixture(scope="module")
def runner():
    return runpy.run_path(str(SCRIPTS / "gpu"))


@pytest.fixture(scope="module")
def report():
    return runpy.run_path(str(SCRIPTS / "report"))["main"]


def statuses(path):
    return [(stage["name"], stage["status"]) for stage in json.loads(path.read_text())["stages"]]


def test_stages_go_on_past_failures_and_leave_nothing_running(runner, tmp_path):
    def stage(name, seconds, *command):
        return runner["Stage"](name, "checks", seconds, command)

    late, path = tmp_path / "late", tmp_path / "out.json"
    lingering = f"import time; time.sleep(2); open({str(late)!r}, 'w')"
    stages = [
        stage("hangs", 0.3, "sh", "-c", '"$@"; true', "sh", sys.executable, "-Sc", lingering),
        stage("fails", 30, "sh", "-c", "echo why; exit 3"),
        stage("absent", 30, "no-such-program"),
        stage("passes", 30, "cp", str(path), str(tmp_path / "so far.json")),
    ]
    start = time.monotonic()
    assert runner["run"](stages, "cpu", path) == 1

    expected = [("hangs", "out of time"), ("fails", "failed"), ("absent", "skipped")]
    assert statuses(tmp_path / "so far.json") == expected
    assert statuses(path) == [*expected, ("passes", "passed")]
    assert json.loads(path.read_text())["stages"][1]["log"] == "why\n"
    time.sleep(max(start + 2.5 - time.monotonic(), 0))
    assert not late.exists()
    assert runner["run"](stages[2:], "cpu", path) == 0


def test_the_rows_of_a_benchmark_that_fails_reach_the_report(runner, report, tmp_path, capsys):
    def stage(name, script):  # The script's $2 is the file after --json.
        return runner["Stage"](name, "benchmarks", 30, ("sh", "-c", f"{script}; exit 1", measured))

    measured = write_results(tmp_path / "measured.json", {"ottava": 0.004})
    stages = [stage("half a file", 'head -c 50 "$0" > "$2"'), stage("partial", 'cp "$0" "$2"')]
    assert runner["run"](stages, "cpu", tmp_path / "out.json") == 1
    assert report([str(tmp_path / "out.json")]) == 0
    out = capsys.readouterr().out
    assert "Median times on a card" in out
    assert "| partial | far | 8x8x8 | 4.00 ms |" in out
    assert "- Stage `half a file`: failed\n- Stage `partial`: failed\n" in out


def test_a_run_that_is_stopped_records_its_stage_and_starts_no_other(tmp_path):
    program, started = tmp_path / "python", tmp_path / "started"
    program.write_text(f"#!/bin/sh\necho begun; touch '{started}'; exec sleep 30\n")
    program.chmod(0o755)
    launch = (
        f"import runpy, sys; sys.executable = {str(program)!r}; "
        f"runpy.run_path({str(SCRIPTS / 'gpu')!r}, run_name='__main__')"
    )
    path = tmp_path / "out.json"
    flags = ["--only", "benchmarks", "--json", path]
    with subprocess.Popen([sys.executable, "-c", launch, *flags]) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 130
    assert statuses(path) == [("compiled step", "interrupted")]
    assert json.loads(path.read_text())["stages"][0]["log"] == "begun\n"


@pytest.mark.parametrize("table", ["cpu", "cuda"], ids=["host", "card"])
def test_every_benchmark_stage_selects_something(runner, table):
    for stage in runner["all_stages"](table, True):
        if stage.group == "benchmarks":
            arguments = ["cpu" if word == "cuda" else word for word in stage.command[3:]]
            assert ottava_main([*arguments, "--skip", "*"]) == 0, stage.name


@pytest.mark.parametrize("group", ["checks", "benchmarks"])
def test_a_group_ends_within_ten_minutes_on_a_gpu(runner, group):
    stages = [stage for stage in runner["all_stages"]("cuda", False) if stage.group == group]
    assert 0 < sum(stage.seconds + runner["GRACE_SECONDS"] for stage in stages) < 600


def test_chosen_stages_keep_their_order_and_get_the_slack(runner, capsys):
    assert runner["main"](["--list", "--only", "Llama*", "--only", "memcheck", "--slack", "2"]) == 0
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == [
        "memcheck (checks, 220 s)",
        "Llama-3-8B (benchmarks, 90 s)",
        "Llama-3-8B in bf16 (benchmarks, 60 s)",
    ]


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


def test_an_older_file_opens_and_its_rehearsals_are_not_missed(report, tmp_path, capsys):
    path = Path(write_results(tmp_path / "old.json", {"ottava": 0.004}))
    stage = {"command": "ottava bench", "status": "out of time", "seconds": 180.0, "log": ""}
    stages = [
        stage | {"name": "rehearsal of compiled step", "group": "rehearsals"},
        stage | {"name": "compiled step", "group": "benchmarks"},
    ]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"stages": stages}))
    assert report([str(path)]) == 0
    out = capsys.readouterr().out
    assert "| layer | far | 8x8x8 | 4.00 ms |" in out
    assert "- Stage `compiled step`: out of time" in out
    assert "rehearsal" not in out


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
