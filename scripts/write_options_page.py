"""Prints docs/options.md from the table of options. `make options-page` runs it.

The command's help has each option's flags and text, and the Python extension has its keyword.
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from reshard._core import Verb, options_of

COMMANDS = ["inspect", "verify", "diff", "merge", "convert", "average", "merge-weights"]

HEAD = """\
# Options

<!-- `make options-page` writes this file from the table of options. -->

This page lists every option, under the commands that take it. `reshard COMMAND --help` prints
the same text. [The command](command.md) explains the rules behind the options, and
[the tutorial](tutorial.md) shows them at work. The last column has the keyword of the
[Python function](python.md#run-a-job) that does the command's job.

## Commands

| Command | Purpose |
|---|---|
"""

# The flags, perhaps a placeholder, and the text, which is on the next line if the flags are long.
OPTION = re.compile(r"^  (-\S+(?: \S+)?)\s+(.+)$", re.MULTILINE)


@dataclass(frozen=True)
class Option:
    flags: str
    meaning: str


def help_of(executable: Path, command: str) -> str:
    words = [str(executable), command, "--help"]
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def options_in(help_text: str) -> list[Option]:
    section = help_text.partition("\nOptions:\n")[2].partition("\n\n")[0]
    return [
        Option(flags, meaning)
        for flags, meaning in OPTION.findall(section)
        if "--help" not in flags
    ]


def keywords_of(command: str) -> list[str]:
    """In the order of the help. The options after these, such as --json, are the command's own."""
    if command == "merge-weights":
        return []
    return [
        f"{name}=False" if default is True and name != "sync" else name
        for name, _, _, default in options_of(Verb[command.upper()])
        # One flag of `inspect` stands for both with_rules and rules.
        if (command, name) != ("inspect", "rules")
    ]


def listed(commands: tuple[str, ...]) -> str:
    if len(commands) == len(COMMANDS):
        return "Every command"
    *others, last = (f"`{command}`" for command in commands)
    return f"{', '.join(others)} and {last}" if others else last


def row_of(option: Option, keyword: str) -> str:
    flags = re.sub(r",(?=-)", "`, `", option.flags)
    meaning = option.meaning.replace("*", r"\*").replace(" _", r" \_")
    if len(choices := flags.split("|")) > 4:
        flags, first = choices[0].split()
        flags += " NAME"
        meaning = f"One of `{'`, `'.join([first, *choices[1:]])}`. {meaning}"
    cells = [f"`{flags}`", meaning, keyword and f"`{keyword}`"]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def page(executable: Path) -> str:
    text = HEAD
    commands_of: dict[Option, tuple[str, ...]] = {}
    keywords: dict[Option, str] = {}
    for command in COMMANDS:
        help_text = help_of(executable, command)
        purpose, usage = help_text.splitlines()[:2]
        text += f"| `{usage.removeprefix('Usage: ').replace(' [OPTIONS]', '')}` | {purpose} |\n"
        options = options_in(help_text)
        keywords |= zip(options, keywords_of(command), strict=False)
        for option in options:
            commands_of[option] = (*commands_of.get(option, ()), command)

    # The options of a single command come first, and those that all commands take come last.
    for commands in sorted(dict.fromkeys(commands_of.values()), key=len):
        text += f"\n## {listed(commands)}\n\n| Option | Meaning | In Python |\n|---|---|---|\n"
        for option in commands_of:
            if commands_of[option] == commands:
                text += row_of(option, keywords.get(option, ""))
    return text


if __name__ == "__main__":
    print(page(Path(sys.argv[1])), end="")
