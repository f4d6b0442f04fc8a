"""Each page's Python samples run in order, apart from those marked title="not run"."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch

import ottava

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
SAMPLE = re.compile(r"^```python([^\n]*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    try:
        for sample in SAMPLE.finditer(text):
            if "not run" not in sample[1]:
                lines_above = "\n" * text.count("\n", 0, sample.start(2))
                exec(compile(lines_above + sample[2], page, "exec"), namespace)
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []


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
