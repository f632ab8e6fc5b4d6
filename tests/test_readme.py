"""The examples of the README and of docs/, as they stand there.

`.ci/run` and tests/install do the builds that they describe. After a message has changed, run these
tests with RESHARD_MANUAL=update, which writes the real output of the commands into the pages.
"""

import doctest
import os
import re
import sys
from pathlib import Path

import pytest

import write_options_page
from checks import REPOSITORY
from stores import mock_service
from stores.conftest import use_endpoint
from transcripts import Shell, blocks_of, is_shown_as

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
# The commands on these pages are those of the project's developers.
NOT_THE_MANUAL = {"architecture.md", "benchmarks.md"}
MANUAL = [page for page in PAGES if page.name not in NOT_THE_MANUAL]
WITH_EXAMPLES = [page for page in MANUAL if blocks_of(page.read_text(), "console", "pycon")]

# The first line of an example that cannot run on examples/ says what it lacks.
MARK = "# Needs "


@pytest.fixture
def clone(executable, tmp_path, monkeypatch):
    """A folder with examples/ and an installed reshard. URLs lead only to a local mock."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(REPOSITORY / "examples")
    script = tmp_path / "bin/reshard-python"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m reshard "$@"\n')
    script.chmod(0o755)
    folders = [executable.parent, script.parent, Path(sys.executable).parent, os.environ["PATH"]]
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    for name, value in {
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": str(REPOSITORY / "python"),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HOME": str(tmp_path),
        "LC_ALL": "C",
    }.items():
        monkeypatch.setenv(name, value)
    buckets = mock_service.Buckets()
    use_endpoint(monkeypatch, buckets.endpoint)
    yield
    buckets.close()


def run_session(code, names, page):
    """Runs a `pycon` block. `names` has the variables that the page's earlier blocks left."""
    session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(session, out=report.append, clear_globs=False).failed, "".join(report)
    names |= session.globs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_print_what_the_page_shows(clone, page):
    text = replayed = page.read_text()
    shell, names = Shell(), {}
    for block in blocks_of(text, "console", "pycon", "python"):
        language, code = block.groups()
        if language == "console":
            replayed = replayed.replace(block[0], f"```console\n{shell.replay(code)}```", 1)
        elif language == "pycon":
            run_session(code, names, page)
        elif not code.startswith(MARK):
            exec(code, names)
    if os.environ.get("RESHARD_MANUAL") == "update":
        page.write_text(replayed)
    else:
        assert replayed == text, "if the new output is right, run with RESHARD_MANUAL=update"


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_an_example_that_is_not_run_says_what_it_needs(page):
    for block in blocks_of(page.read_text(), "sh", "python"):
        language, code = block.groups()
        if language == "python":
            assert page in WITH_EXAMPLES or code.startswith(MARK), code
        elif re.search(r"^(reshard|torchrun|srun) ", code, re.MULTILINE):
            assert MARK in code.split("\nreshard ")[0], code


def test_only_times_and_elided_text_may_differ():
    assert is_shown_as("wrote 2 files in 1.20 s, 3 kB/s\n", "wrote 2 files in 0.01 s, 2.1 MB/s\n")
    assert is_shown_as("a\nb\nc\nd\n", "a\n...\nd\n")
    assert not is_shown_as("wrote 3 files in 0.01 s\n", "wrote 2 files in 0.01 s\n")
    assert not is_shown_as("warning: new\n", "")


def test_the_page_of_options_is_that_of_the_table(executable):
    page = (REPOSITORY / "docs/options.md").read_text()
    assert page == write_options_page.page(executable), "run `make options-page`"


def test_the_readme_lists_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert not [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme]


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        titles = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [*REPOSITORY.glob("*.md"), *PAGES[1:], REPOSITORY / "examples/README.md"]:
        for file, anchor in re.findall(r"\]\(([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(target), (page, file, anchor)
