"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Gloo can abort a process that exits while its threads are still letting go of tensors.
GOODBYE = "import time; time.sleep(0.2)"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_a_pages_examples_run(page, tmp_path):
    def run(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stdout + done.stderr

    script, suites = [], []
    for example in examples(page):
        if named := re.match(r"# (test_\w+\.py)", example):
            (tmp_path / named[1]).write_text(example)
            suites.append(named[1])
        else:
            script.append(example)
    if suites:
        run("-m", "pytest", "-p", "modestack.testing.plugin", *suites)
    if script:
        launcher = []
        if ranks := re.match(r"<!-- ranks: (\d+) -->", page.read_text()):
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks[1]}"]
            launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            launcher += ["--local-addr=127.0.0.1"]
            script.append(GOODBYE)
        (tmp_path / "page.py").write_text("\n".join(script))
        run(*launcher, "page.py")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
