import json
import random

import pytest

from ottava.tools.cli import main

TINY = ["--width", 32, "--layers", 1, "--context", 16, "--batch", 4, "--steps", 6]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def text_file(tmp_path):
    """A few thousand bytes that a tiny model can learn something about."""
    words = random.Random(0).choices(["the", "quick", "brown", "fox", "naïve", "dog\n"], k=800)
    path = tmp_path / "text.txt"
    path.write_text(" ".join(words) + "\n", encoding="utf-8")
    return path


@pytest.fixture
def tiny_flags(text_file):
    return [str(flag) for flag in (*TINY, "--data", text_file)]


@pytest.fixture
def train(tiny_flags, tmp_path):
    """Trains a tiny model in this process, and returns the records of its log."""

    def run(*flags, log="log.jsonl"):
        path = tmp_path / log
        assert main(["train", *tiny_flags, "--log", str(path), *map(str, flags)]) == 0
        return [json.loads(line) for line in path.read_text().splitlines()]

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail with a single line, and returns that line."""

    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run
