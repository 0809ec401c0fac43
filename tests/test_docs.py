"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name != "api.md" and examples(p)], ids=lambda page: page.name
)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


def test_links_lead_to_files():
    links = [
        (page.name, page.parent / target)
        for page in PAGES
        if page.name != "api.md"
        for target in re.findall(
            r"\]\((?!https?:)([\w./-]+\.\w+|[\w./-]+/)[#)]", page.read_text("utf-8")
        )
    ]
    assert links
    assert [link for link in links if not link[1].exists()] == []
