import base64
import re
from xml.etree import ElementTree

import pytest
from support import ROOT, TINY, cli, expert_data

from blast_agent import BlastError, Memory


def figures(page):
    """The words in each figure, by its title."""
    found = re.findall(r'<img alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)"', page)
    return {
        alt: " ".join(ElementTree.fromstring(base64.b64decode(svg)).itertext())
        for alt, svg in found
    }


def test_the_page_holds_every_figure_and_refers_to_nothing_else(tmp_path):
    out = cli("report", ROOT / "tests/fixtures/format1", "--out", tmp_path / "a/page.html").stdout
    page = (tmp_path / "a/page.html").read_text()
    shown = figures(page)
    assert out.strip().endswith("page.html")
    assert "memory policy" in shown["Retention curves"]
    assert "live learner" in shown["Tasks over time"]
    assert "posterior probability" in shown["The weights λ"]
    assert "moon" in shown["Where the kept rows lie"]
    assert not re.search(r'<script|href=|src="(?!data:)', page)


def test_names_stay_text_and_a_bare_memory_has_a_page(memory, tmp_path):
    name = "<script>$\\x$ 月"
    with Memory(tmp_path / "bare") as bare:
        bare.add(expert_data(steps=50), name=name, heuristics="coverage", keep=1, **TINY)
    page = bare.report().read_text()
    assert "<script>" not in page
    assert name in figures(page)["Where the kept rows lie"]
    assert "this memory" in figures(memory.report().read_text())["Retention against bytes"]
    with pytest.raises(BlastError, match=r"should end in \.html"):
        memory.report(memory.path / "catalog.sqlite")
    with pytest.raises(BlastError, match="does not hold a finished comparison"):
        memory.report(comparison=tmp_path)
