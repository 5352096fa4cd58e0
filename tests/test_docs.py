"""Every Python block of the README and the docs runs, page by page. The blocks assert what their text claims."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = {
    name: re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S) for name, path in PAGES.items()
}


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("page", [name for name in PAGES if BLOCKS[name]])
def test_examples_run(page, tmp_path, monkeypatch):
    if page == "pytorch-geometric.md":
        pytest.importorskip("torch_geometric")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCKS[page]), page, "exec"), {"__name__": "example"})


def test_links_lead_somewhere():
    for path in PAGES.values():
        for target in re.findall(r"\]\(([\w./-]+)[#)]", path.read_text("utf-8")):
            assert (path.parent / target).exists(), (path.name, target)
