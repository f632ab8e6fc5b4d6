"""The order of the folders that docs/architecture.md gives."""

import re

from checks import REPOSITORY

LAYERS = [
    "base",
    "core",
    "storage",
    "kernels",
    "engine",
    "containers",
    "state",
    "models",
    "transforms",
    "formats",
    "jobs",
    "compat",
    "options",
    "api",
    "cli",
]


def includes():
    for path in (REPOSITORY / "src").rglob("*.[ch]*"):
        for header in re.findall(
            r'^#include "(?!reshard/)(.+/.+)"', path.read_text(), re.MULTILINE
        ):
            yield path.relative_to(REPOSITORY / "src").parts, tuple(header.split("/"))


def test_a_folder_depends_only_on_those_above_it():
    pairs = list(includes())
    assert pairs
    assert not [
        (own, other) for own, other in pairs if LAYERS.index(other[0]) > LAYERS.index(own[0])
    ]


def test_no_format_includes_the_files_of_another():
    of_formats = [
        (own, other)
        for own, other in includes()
        if own[0] == other[0] == "formats" and len(other) > 2
    ]
    assert of_formats
    assert not [(own, other) for own, other in of_formats if own[1] != other[1]]
