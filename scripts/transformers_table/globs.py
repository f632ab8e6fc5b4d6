"""Turns the regular expressions in transformers' lists of names into shell patterns."""

import re
from collections.abc import Iterator

#: Each piece of a regular expression, and what it becomes. Anything else stands for itself.
PIECES = {r"\d+": "[0-9]*", ".*": "*", r"\.": "."}
CHOICE = re.compile(r"\((?:\?:)?([^()]*)\)(\??)")


def _without_choices(expression: str) -> list[str]:
    choice = CHOICE.search(expression)
    if not choice:
        return [expression]
    before, after = expression[: choice.start()], expression[choice.end() :]
    options = [*choice[1].split("|"), *[""] * bool(choice[2])]
    return [one for option in options for one in _without_choices(before + option + after)]


def _glob(expression: str) -> str:
    return re.sub("|".join(map(re.escape, PIECES)), lambda piece: PIECES[piece[0]], expression)


def globs_for(expression: str) -> Iterator[str]:
    """Patterns for the names in which the expression is found at the start of a component.

    They are matched against a name with a dot before it.
    """
    for one in _without_choices(expression):
        body = _glob(one.removeprefix("^").removesuffix("$"))
        if re.search(r"[\\+{(?]", body):
            raise ValueError(f"no shell pattern stands for {expression!r}")
        start = "." if one.startswith("^") else "*" if body[0] in ".*" else "*."
        yield re.sub(r"\*+", "*", start + body + ("" if one.endswith("$") else "*"))
