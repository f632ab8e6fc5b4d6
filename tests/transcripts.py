"""Runs the `console` blocks of a page, and compares what they print with what the page shows.

A command follows `$ `, and its output follows the command. `...` stands for any text. Times may
differ. A command must succeed, unless the page shows its error or asks for `echo $?` next.
"""

import doctest
import re
import subprocess
from dataclasses import dataclass

TIMEOUT_S = 300

_STEP = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_TIMING = re.compile(r" in [\d.]+ s(, [\d.]+ \w+/s)?")
# A job reports its progress if a busy machine holds it up for long enough.
_PROGRESS = re.compile(r"^ *\d+%.*\n", re.MULTILINE)


def blocks_of(text, *languages):
    """The matches have the language as group 1 and the code as group 2."""
    pattern = rf"^```({'|'.join(languages)})\n(.*?)^```"
    return list(re.finditer(pattern, text, re.MULTILINE | re.DOTALL))


def is_shown_as(printed, shown):
    printed, shown = (_TIMING.sub("", text) for text in (printed, shown))
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


@dataclass
class Shell:
    """Runs commands in the current folder, and keeps `$?` from one to the next."""

    status: int = 0

    def run(self, command):
        done = subprocess.run(
            ["sh", "-c", f"(exit {self.status}); {command}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=TIMEOUT_S,
        )
        self.status = done.returncode
        return _PROGRESS.sub("", done.stdout)

    def replay(self, block):
        """Returns the block, with the real output wherever the block shows something else."""
        steps = _STEP.findall(block)
        assert steps and block.startswith("$ "), block
        replayed = ""
        for number, (command, shown) in enumerate(steps, start=1):
            printed = self.run(command)
            is_status_shown = number < len(steps) and steps[number][0] == "echo $?"
            is_error_shown = self.status == 2 and "error: " in shown
            assert self.status == 0 or is_status_shown or is_error_shown, f"{command}\n{printed}"
            replayed += f"$ {command}\n{shown if is_shown_as(printed, shown) else printed}"
        return replayed
