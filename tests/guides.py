"""Runs the commands of docs/guides.md as they stand there."""

import os
import re
import subprocess

from checks import REPOSITORY, TIMEOUT_S


def follow_guide(title, executable, folder="."):
    """Runs the shell blocks below a heading, in a folder that has what they name."""
    page = (REPOSITORY / "docs/guides.md").read_text()
    section = re.search(
        rf"^#+ {re.escape(title)}\n(.*?)(?=^##|\Z)", page, re.MULTILINE | re.DOTALL
    )[1]
    blocks = re.findall(r"^```sh\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    assert blocks
    environment = os.environ | {"PATH": f"{executable.parent}{os.pathsep}{os.environ['PATH']}"}
    for block in blocks:
        done = subprocess.run(
            ["sh", "-ec", block],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert done.returncode == 0, block + done.stderr
