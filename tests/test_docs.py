"""Every Python sample in the documentation runs, links resolve, and generated text is current."""

import re
import subprocess
import sys

import pytest

from scripts import api_reference, benchmark_tables
from tests.support.subprocesses import REPOSITORY_ROOT, create_environment, run_python

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def extract_samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_samples(page)], ids=lambda page: page.name
)
def test_page_samples_run_in_order(page, tmp_path):
    """Uses a subprocess, because a dtype policy or a second strategy would outlive the test."""
    (tmp_path / "samples.py").write_text("\n".join(extract_samples(page)))
    if "os.environ" in page.read_text():
        # TensorFlow reads some variables at import, which has already happened in a forked process.
        command = [sys.executable, "samples.py"]
        subprocess.run(command, cwd=tmp_path, env=create_environment(), check=True)
    else:
        run_python("samples.py", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_api_reference_matches_docstrings():
    assert api_reference.PAGE_PATH.read_text() == api_reference.render_page(), "Run `make docs`."


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "<!-- results" in page.read_text()], ids=lambda x: x.name
)
def test_tables_match_stored_results(page):
    assert page.read_text() == benchmark_tables.fill_tables(page.read_text()), "Run `make docs`."
