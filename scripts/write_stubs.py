"""Prints python/reshard/_keywords.pyi, the types of each verb's keywords. `make stubs` runs it."""

from reshard._core import OptionType, Verb, options_of

HEAD = """\
# The keywords of each verb, for type checkers. `make stubs` writes this from the table of options.

from collections.abc import Iterable, Mapping
from typing import Literal, TypedDict

from reshard._options import StrPath
"""

ANNOTATIONS = {
    OptionType.FLAG: "bool",
    OptionType.COUNT: "int",
    OptionType.COUNTS: "Iterable[int]",
    OptionType.NUMBER: "float",
    OptionType.NUMBERS: "Iterable[float]",
    OptionType.SIZE: "int | str",
    OptionType.TEXT: "str",
    OptionType.TEXTS: "StrPath | Iterable[StrPath]",
    OptionType.PATH: "StrPath",
    OptionType.DTYPE: "object",
    OptionType.DTYPES: "Mapping[str, object]",
    OptionType.RENAMINGS: "Mapping[str, str]",
}


def stubs() -> str:
    text = HEAD
    for verb in Verb:
        if verb is Verb.MERGE_WEIGHTS:
            continue
        text += f"\nclass {verb.name.title()}(TypedDict, total=False):\n"
        for name, option_type, choices, _ in options_of(verb):
            annotation = ANNOTATIONS.get(option_type) or f"Literal{choices}"
            text += f"    {name}: {annotation} | None\n"
    return text


if __name__ == "__main__":
    print(stubs(), end="")
