"""The manual: its reference, its links and its tutorial."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import DEADLINE, ROOT, python

DOCS = ROOT / "docs"


def test_the_reference_is_that_of_the_code():
    pages = runpy.run_path(str(DOCS / "write_reference.py"))["pages"]()
    assert "--min-retention" in pages["commands.md"]
    for name, text in pages.items():
        assert (DOCS / name).read_text(encoding="utf-8") == text, "run `make docs`"


def test_the_site_builds_with_no_broken_link(tmp_path):
    python("-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    assert (tmp_path / "tutorial/index.html").exists()


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_site_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#]+)", (ROOT / page).read_text(encoding="utf-8"))
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path):
    text = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    printed = ""
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            (tmp_path / "learn.py").write_text(code, encoding="utf-8")
            code = "python learn.py"
        done = subprocess.run(
            ["sh", "-ec", code],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        printed += done.stdout

    returns = dict(re.findall(r"^([a-z ]+ on [a-z]+): (-?\d+)$", printed, re.MULTILINE))
    assert len(returns) == 5
    assert [name for name, mean in returns.items() if int(mean) < -300] == ["last model on earth"]
