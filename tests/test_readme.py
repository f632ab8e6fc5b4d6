"""The README's examples, as they stand there. `.ci/run` and tests/install do its builds."""

import os
import re
import subprocess
import sys
from pathlib import Path

from checks import REPOSITORY, TIMEOUT_S

README = (REPOSITORY / "README.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)


def test_the_examples_run(reshard):
    Path("examples").symlink_to(REPOSITORY / "examples")
    folders = [reshard.executable.parent, Path(sys.executable).parent, os.environ["PATH"]]
    environment = os.environ | {
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": str(REPOSITORY / "python"),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    shell = [
        ["sh", "-ec", block]
        for block in blocks("sh")
        if re.search("^(reshard|torchrun) ", block, re.MULTILINE)
    ]
    python = [[sys.executable, "-c", block] for block in blocks("python")]
    assert shell and python
    for command in shell + python:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S
        )
        assert done.returncode == 0, command[-1] + done.stderr


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(target), (page, file, anchor)
