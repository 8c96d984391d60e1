"""The page of figures: each row stands once, and so does each machine."""

import json
import re

import pytest

from benchmarks import report

PAGE = "Top.\n<!-- figures -->\nstale\n<!-- end -->\nMethod.\n"
MEAN = "These 2 loops | 1 ms | JAX 2 ms | 0.50 (0.40 to 0.60)"
STENCIL = "Stencil | 3 ms | JAX 1 ms | 3.00 (2.90 to 3.10)"


@pytest.fixture
def sections(monkeypatch):
    mean = report.Shown("loops", r"These (\d+) loops", r"\1 programs")
    page = {"Loops": (mean, report.Shown("absent", "")), "Room": (report.Shown("memory", ""),)}
    monkeypatch.setattr(report, "PAGE", page)
    return {
        "loops": {"run": "One CPU.", "races": [STENCIL, MEAN], "figures": []},
        "memory": {"run": "One CPU.", "races": [], "figures": ["Memory | 1 MiB"]},
    }


def test_the_page_has_the_chosen_rows_under_their_headings(sections):
    loops, room = report.rendered(PAGE, sections).split("## Room")
    assert "| 2 programs | 1 ms | JAX 2 ms | 0.50 (0.40 to 0.60) |\n" in loops
    assert "Stencil" not in loops + room and "stale" not in loops + room
    assert room.endswith("| Memory | 1 MiB |\n\n<!-- end -->\nMethod.\n")


def test_a_run_that_all_suites_share_is_stated_once(sections):
    page = report.rendered(PAGE, sections)
    assert page.count("One CPU.") == 1 and "Run" not in page


def test_rows_from_different_runs_say_which(sections):
    sections["memory"]["run"] = "Another CPU."
    page = report.rendered(PAGE, sections)
    assert "- Run A: One CPU.\n- Run B: Another CPU." in page
    assert "0.60) | A |" in page and "| 1 MiB | B |" in page


def test_a_page_without_its_markers_is_refused(sections):
    with pytest.raises(ValueError, match="lacks <!-- figures -->"):
        report.rendered("Method.", sections)


def test_the_published_page_shows_each_published_row_once():
    page = (report.DOCS / "performance.md").read_text("utf-8")
    stored = json.loads((report.DOCS / "performance.json").read_text("utf-8"))
    assert report.rendered(page, stored) == page, "run `python -m benchmarks.report`"
    shown = []
    for suite, pattern, _ in (each for rows in report.PAGE.values() for each in rows):
        rows = [*stored[suite]["races"], *stored[suite]["figures"]]
        found = [row for row in rows if re.match(pattern, row)]
        assert found, pattern
        shown += found
    assert len(shown) == len(set(shown))
