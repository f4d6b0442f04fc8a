"""Each page's Python samples run in order, and its links lead to a file and a heading."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch

import ottava

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")])
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")

# What torchrun gives a single process. Port 0 takes any free one.
ONE_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    if "dist.init_process_group()" in text:
        for name, value in ONE_RANK.items():
            monkeypatch.setenv(name, value)
    namespace = {"__name__": "__main__"}
    try:
        for sample in SAMPLE.finditer(text):
            lines_above = "\n" * text.count("\n", 0, sample.start(1))
            exec(compile(lines_above + sample[1], page, "exec"), namespace)
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def links_of(page):
    """Each relative link's file and anchor, which may be empty."""
    links = LINK.findall(re.sub(r"`[^`]*`", "", prose_of(page)))
    parts = (link.partition("#") for link in links)
    return [((page.parent / path).resolve() if path else page, name) for path, _, name in parts]


def anchors_of(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    broken = [
        (file, anchor)
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {file for file, _ in links_of(readme)} == {readme}


@pytest.mark.parametrize("name", ["", "optim", "fused", "experts", "distributed", "checking"])
def test_the_reference_has_every_public_name_with_its_arguments(name):
    package = getattr(ottava, name, ottava)
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for member in package.__all__:
        value = getattr(package, member)
        if inspect.ismodule(value):
            continue
        entry = re.search(rf"`{member}(\(.*?\))?`", text)
        assert entry, f"docs/api.md lacks {member}"
        if entry[1]:
            arguments = ast.parse(f"def _{entry[1]}: ...").body[0].args
            documented = [argument.arg for argument in (*arguments.args, *arguments.kwonlyargs)]
            assert documented == list(inspect.signature(value).parameters)
