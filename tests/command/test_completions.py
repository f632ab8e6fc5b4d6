"""The completions, as each shell itself offers them."""

import os
import subprocess
from pathlib import Path

import pytest

from checks import TIMEOUT_S

BASH = """
source ./completions
read -ra COMP_WORDS <<< "$1"
COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
_reshard reshard "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
echo "${COMPREPLY[@]}"
"""
# zsh completes only on a terminal. The line is typed into one, and completed with a tab.
ZSH = """
mkdir functions; cp completions functions/_reshard
zmodload zsh/zpty
zpty shell zsh -f
zpty -w shell 'fpath+=($PWD/functions); autoload compinit; compinit -uD'
zpty -w shell 'reshard() { print -r -- "$@[-1]" > completed; exit }'
zpty -w shell "$1"$'\\t'
zpty -r shell > /dev/null
cat completed
"""
FISH = "source completions; complete --do-complete $argv[1] | cut -f1"
SHELLS = {
    "bash": ["bash", "--norc", "-c", BASH, "bash"],
    "zsh": ["zsh", "-f", "-c", ZSH, "zsh"],
    "fish": ["fish", "--no-config", "-c", FISH],
}


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("reshard conv", "convert"),
        ("reshard convert a b --ignore-s", "--ignore-setting"),
        ("reshard convert a b --no-op", "--no-optimizer"),
        ("reshard convert a b --to deep", "deepspeed"),
        ("reshard merge a b --part op", "optimizer"),
        ("reshard verify a --quic", "--quick"),
    ],
)
def test_a_shell_completes_commands_flags_and_values(reshard, shell, line, word):
    Path("completions").write_text(reshard("completions", shell).stdout)
    done = subprocess.run(
        [*SHELLS[shell], line],
        env=os.environ | {"HOME": os.getcwd(), "TERM": "dumb"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert done.stdout.split() == [word], done.stderr


def test_another_shell_is_refused(reshard):
    reshard.refuses("completions", "csh", saying=["csh", "bash, zsh and fish"])
