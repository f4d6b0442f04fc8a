import json
import os
import random
import tracemalloc
from pathlib import Path

import pytest
import torch

from ottava.tools.train import text
from ottava.tools.train.data import Corpus


def fingerprint(*paths):
    return Corpus.of_bytes(paths, context=16, seed=0).fingerprint


def test_each_epoch_visits_every_training_window_once_and_no_validation_window():
    sizes = random.Random(0)
    for seed in range(20):
        context, batch = sizes.randint(1, 9), sizes.randint(1, 40)
        length = sizes.randint(2 * context + 1, 400)
        corpus = Corpus(torch.arange(length), context, seed)
        held_out = set(corpus.validation[:, 0].tolist())
        training = sorted(set(range(0, length - context, context)) - held_out)
        assert held_out
        assert training

        steps = range(2 * len(training) // batch + 1)
        windows = torch.cat([corpus.batch(step, batch) for step in steps])
        assert torch.equal(windows, windows[:, :1] + torch.arange(context + 1))
        for epoch in windows[:, 0].split(len(training))[:2]:
            assert sorted(epoch.tolist()) == training


def test_a_batch_depends_on_seed_and_step_alone():
    used, fresh, other = (Corpus(torch.arange(500), 4, seed) for seed in (1, 1, 2))
    used.batch(90, 8)
    assert torch.equal(used.batch(3, 8), fresh.batch(3, 8))
    assert not torch.equal(other.batch(3, 8), fresh.batch(3, 8))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.removesuffix("\n").encode(),
    ],
    ids=["byte-order mark", "CRLF", "no final newline"],
)
def test_text_as_editors_save_it_reads_the_same(save, text_file, tmp_path):
    (tmp_path / "saved").write_bytes(save(text_file.read_text(encoding="utf-8")))
    assert fingerprint(tmp_path / "saved") == fingerprint(text_file)


def test_a_folder_is_its_visible_files_in_order(text_file, tmp_path):
    folder = tmp_path / "folder"
    (folder / "b").mkdir(parents=True)
    lines = text_file.read_bytes().splitlines(keepends=True)
    (folder / "b" / "rest.md").write_bytes(b"".join(lines[5:]))
    (folder / "a.txt").write_bytes(b"".join(lines[:5]))
    (folder / "empty").touch()
    (folder / ".DS_Store").write_bytes(b"\0\xff")
    (folder / "b" / "loop").symlink_to(folder)
    assert fingerprint(folder) == fingerprint(text_file)


def test_the_default_text_outlasts_the_default_run():
    assert Corpus.of_bytes([], 64, 0).size > 2_500_000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "no text"),
        (b" \n" * 500, "no text"),
        (b"brief", "too short"),
        (("café " * 100).encode("cp1252"), "not UTF-8"),
        (("text " * 100).encode("utf-16"), "not UTF-8"),
        (("text " * 100).encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["missing", "empty", "blank", "short", "cp1252", "utf-16", "utf-16-le"],
)
def test_bad_text_gets_one_line_that_names_the_file(content, cause, tmp_path, refusal):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    line = refusal("train", "--data", path)
    assert cause in line
    assert str(path) in line


def test_an_empty_folder_is_refused(tmp_path, refusal):
    assert "no text" in refusal("train", "--data", tmp_path)


@pytest.mark.parametrize("name", ["data.jsonl", "train.json"])
def test_json_lines_give_their_text_field(name, text_file, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 50)
    lines = text_file.read_text(encoding="utf-8").splitlines()
    records = [json.dumps({"id": 1, "text": line}) for line in lines]
    Path(name).write_text("\r\n\r\n".join(records), encoding="utf-8-sig")
    assert fingerprint(Path(name)) == fingerprint(text_file)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": []}', 'no "text" field'),
        ('{"text": null}', 'no "text" field'),
        ("[1]", 'no "text" field'),
        ('{"text": "cut', "not a record"),
        (r'{"text": "\ud800"}', "surrogate"),
    ],
)
def test_a_bad_record_gets_one_line_that_names_it(line, cause, refusal):
    Path("data.jsonl").write_text(f'{{"text": "good"}}\n{line}\n')
    found = refusal("train", "--data", "data.jsonl")
    assert "data.jsonl, line 2," in found
    assert cause in found


def test_a_bad_byte_is_located_past_the_first_block(refusal):
    Path("late.txt").write_bytes(b"a" * 100_000 + b"\xff" + b"a" * 100)
    assert "at byte 100000" in refusal("train", "--data", "late.txt")


def test_a_pipe_is_read_unless_nothing_writes_to_it(text_file, refusal):
    reading, writing = os.pipe()
    os.write(writing, text_file.read_bytes())
    os.close(writing)
    assert fingerprint(Path(f"/dev/fd/{reading}")) == fingerprint(text_file)
    os.close(reading)
    os.mkfifo("pipe")
    assert "pipe that nothing writes to" in refusal("train", "--data", "pipe")


def test_names_need_not_be_utf8(train, text_file):
    data, page = (Path(os.fsdecode(name)) for name in (b"caf\xe9.txt", b"caf\xe9.html"))
    data.write_bytes(text_file.read_bytes())
    train("--data", data, "--compare", "--page", page, "--save", page.with_suffix(".pt"))
    assert "</html>" in page.read_text(encoding="utf-8")


def test_text_past_the_limit_is_refused_unread(refusal):
    with Path("huge.txt").open("wb") as file:
        file.truncate(text.usable_memory() // 2 + 1)  # a hole, whose NUL bytes would be refused
    assert "huge.txt is too large" in refusal("train", "--data", "huge.txt")


def test_reading_takes_little_more_than_the_text():
    size = Path("long.txt").write_bytes("naïve 🦊 jumps\n".encode() * 200_000)
    tracemalloc.start()
    fingerprint(Path("long.txt"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size < peak < 1.5 * size
