import json
import runpy
import shlex

import pytest


def test_runs_are_tabulated_plotted_and_never_repeated(tiny_flags, tmp_path, pytestconfig, capsys):
    pytest.importorskip("matplotlib")
    results = tmp_path / "results"
    main = runpy.run_path(str(pytestconfig.rootpath / "scripts" / "accuracy"))["main"]
    arguments = [
        "--seeds",
        "1",
        "--results",
        str(results),
        f"--flags={shlex.join(tiny_flags)}",
        "rowwise",
    ]

    def written():
        return {path: path.stat().st_mtime_ns for path in results.glob("*.jsonl")}

    assert main(arguments) == 0
    first = capsys.readouterr()
    before = written()
    losses = [json.loads(path.read_text().splitlines()[-1])["validation_loss"] for path in before]
    rows = [line.split(" | ") for line in first.out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["| twin", "| rowwise"]
    twin, ours = sorted(losses, reverse=float(rows[0][2]) > float(rows[1][2]))
    assert [row[2] for row in rows] == [f"{twin:.4f}", f"{ours:.4f}"]
    assert float(rows[1][3].rstrip("%")) == pytest.approx(100 * (ours / twin - 1), abs=0.01)
    assert (results / "accuracy.png").read_bytes().startswith(b"\x89PNG")

    assert main([*arguments, "bad=--heads 3"]) == 1
    second = capsys.readouterr()
    assert second.out == first.out
    assert "--heads 3" in second.err
    assert written() == before
