"""Turns pairs of names into a few rules. src/models/transformers/patterns.h applies such rules.

A rule replaces the first components of a name. In a rule, '#' stands for any number. Of the rules
that match a name, the one that matches most of it counts.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

#: A live name, and the same name in files.
Pair = tuple[str, str]
LIVE, FILE = 0, 1

INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def template(name: str) -> str:
    return INDEX.sub("#", name)


@cache
def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(r"(\d+)".join(map(re.escape, pattern.split("#"))) + r"(?![^.])")


def numbers_in(pattern: str, name: str) -> tuple[str, ...] | None:
    """The numbers for each '#', if the pattern matches the whole name."""
    match = _regex(pattern).fullmatch(name)
    return match.groups() if match else None


def filled(pattern: str, numbers: Iterable[str]) -> str:
    for number in numbers:
        pattern = pattern.replace("#", number, 1)
    return pattern


def _best(rules: Sequence[Pair], side: int, name: str) -> tuple[int, str]:
    """How much of a name the best rule matches on one side, and the name on the other side."""
    length, result = 0, name
    for rule in rules:
        match = _regex(rule[side]).match(name)
        if match and match.end() > length:
            length = match.end()
            result = filled(rule[1 - side], match.groups()) + name[length:]
    return length, result


def to_file(rules: Sequence[Pair], name: str) -> str:
    return _best(rules, LIVE, name)[1]


def to_live(rules: Sequence[Pair], name: str, in_doubt: int) -> str:
    """`in_doubt` is the side that a name is taken for, if it matches both equally well."""
    length, live = _best(rules, FILE, name)
    as_live = _best(rules, LIVE, name)[0]
    return live if length > as_live or (length == as_live and in_doubt == FILE) else name


def generalized(names: Sequence[str], count: int) -> tuple[str, ...] | None:
    """Puts '#' for the first `count` indices of the first name, and for the same in all others."""
    numbers = INDEX.findall(names[0])[:count]
    patterns = []
    for name in names:
        done = ""
        for number in numbers:
            found = re.search(rf"(?<![^.]){number}(?![^.])", name) or re.search(
                rf"(?<!\d){number}(?!\d)", name
            )
            if not found:
                return None
            done, name = done + name[: found.start()] + "#", name[found.end() :]
        patterns.append(done + name)
    return tuple(patterns)


def patterns_for(rows: Iterable[Sequence[str]]) -> dict[tuple[str, ...], Sequence[str]]:
    """Sums up rows of names that belong together as rows of patterns, each with one example."""
    alike = defaultdict(list)
    for row in rows:
        alike[template(row[0])].append(row)
    result: dict[tuple[str, ...], Sequence[str]] = {}
    for first, members in alike.items():
        for count in range(first.count("#"), -1, -1):
            attempts = [(generalized(row, count), row) for row in members]
            found = {patterns: row for patterns, row in attempts if patterns}
            is_function = len({patterns[0] for patterns in found}) == len(found)
            if all(patterns for patterns, _ in attempts) and (is_function or count == 0):
                result |= found
                break
    return result


def _prefixes(pair: Sequence[str]) -> list[Pair]:
    """The rules that would explain a pair, from the shortest to the longest."""
    live, file = (name.split(".") for name in pair)
    rules = [(pair[LIVE], pair[FILE])]
    while len(live) > 1 and len(file) > 1 and live.pop() == file.pop():
        rules.append((".".join(live), ".".join(file)))
    return rules[::-1]


def rules_for(pairs: Iterable[Pair], also_live: Iterable[str] = ()) -> list[Pair]:
    """Rules that turn each name of a pair into the other, and that leave live names alone."""
    examples = patterns_for(pairs)
    rules: list[Pair] = []

    def holds(live: str, file: str) -> bool:
        return (
            to_file(rules, live) == file
            and to_live(rules, file, FILE) == live
            and to_live(rules, live, LIVE) == live
        )

    # A new rule may upset a pair that held. That pair then gets a longer rule of its own.
    is_done = False
    while not is_done:
        is_done = True
        for patterns, example in examples.items():
            for rule in [] if holds(*example) else _prefixes(patterns):
                if rule in rules:
                    continue
                rules.append(rule)
                if holds(*example):
                    is_done = False
                    break
                rules.pop()
    for name in {template(name): name for name in also_live}.values():
        for rule in _prefixes((template(name),) * 2):
            if (
                to_live(rules, name, LIVE) != name
                and _best([rule], LIVE, name)[0] >= _best(rules, FILE, name)[0]
            ):
                rules.append(rule)
    return rules
