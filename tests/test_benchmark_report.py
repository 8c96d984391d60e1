"""The page of figures: each row stands once, and so does each machine."""

import json

import pytest

from benchmarks import report

PAGE = "Top.\n<!-- headlines -->\nstale\n<!-- end -->\nMethod.\n<!-- suites -->\n<!-- end -->\n"
MEAN = "These 2 loops | 1 ms | JAX 2 ms | 0.50 (0.40 to 0.60) | "
STENCIL = "Stencil | 3 ms | JAX 1 ms | 3.00 (2.90 to 3.10) | 1.50, **missed**"


@pytest.fixture
def sections(monkeypatch):
    headline = report.Headline("loops", r"These (\d+) loops", r"\1 programs")
    monkeypatch.setattr(report, "HEADLINES", (headline, report.Headline("absent", "")))
    return {
        "loops": {"run": "One CPU.", "races": [STENCIL, MEAN], "figures": []},
        "untitled": {"run": "One CPU.", "races": [], "figures": ["Memory | 1 MiB"]},
    }


def test_a_headline_row_stands_at_the_top_and_not_below(sections):
    top, below = report.rendered(PAGE, sections).split("Method.")
    assert "| 2 programs | 1 ms | JAX 2 ms |" in top and "Stencil" not in top and "stale" not in top
    assert STENCIL in below and "JAX 2 ms" not in below
    assert "### untitled" in below and "| Memory | 1 MiB |" in below
    assert sections["loops"]["races"] == [STENCIL, MEAN]


def test_a_run_that_all_suites_share_is_stated_once(sections):
    page = report.rendered(PAGE, sections)
    assert page.count("One CPU.") == 1 and "Run" not in page and "From run" not in page


def test_rows_from_different_runs_say_which(sections):
    sections["untitled"]["run"] = "Another CPU."
    page = report.rendered(PAGE, sections)
    assert "- Run A: One CPU.\n- Run B: Another CPU." in page
    assert f"{MEAN.removeprefix('These 2 loops')} | A |" in page
    assert "### untitled\n\nFrom run B." in page


def test_a_page_without_its_markers_is_refused(sections):
    with pytest.raises(ValueError, match="lacks <!-- headlines -->"):
        report.rendered("Method.", sections)


def test_the_published_page_shows_the_published_rows():
    page = (report.DOCS / "performance.md").read_text("utf-8")
    stored = json.loads((report.DOCS / "performance.json").read_text("utf-8"))
    assert report.rendered(page, stored) == page, "run `python -m benchmarks.report`"
