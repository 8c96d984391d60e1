"""The manual's examples run, each page in an interpreter of its own, and its links hold."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from docs import make_operators

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def script_of(page):
    """The page's examples, each on the lines that it has in the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n"))
        script += textwrap.dedent(block[1])
    return script


def run_examples(page, folder):
    """Run the page as a script and then, in that interpreter, the tests that it defines."""
    script = script_of(page)
    if re.search(r"^def test_", script, re.MULTILINE):
        (folder / "test_page.py").write_text("from __main__ import *")
        options = ["-q", "-p", "opswitch.pytest_plugin", "-W", "ignore", "test_page.py"]
        script += f"\nimport pytest\nraise SystemExit(pytest.main({options}))\n"
    (folder / "page.py").write_text(script, encoding="utf-8")
    return subprocess.run(
        [sys.executable, "page.py"],
        cwd=folder,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )


def case_of(page):
    marks = [pytest.mark.peers] * ("import torch" in script_of(page))
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", [*map(case_of, filter(script_of, PAGES))])
def test_the_examples_of_a_page_run(page, tmp_path):
    done = run_examples(page, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_failing_test_in_a_later_block_fails_the_page_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\nText.\n```python\ndef test_x():\n    assert x == 2\n```\n"
    )
    done = run_examples(page, tmp_path)
    assert done.returncode == 1 and "page.py:7" in done.stdout


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "examples" / "plugin" / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


@pytest.mark.onednn
def test_the_table_of_operators_is_current():
    written = make_operators.PAGE.read_text(encoding="utf-8")
    assert written == make_operators.render(), "run `python -m docs.make_operators`"
