"""The rules of docs/architecture.md about which code may know what."""

import re

from checks import REPOSITORY
from reshard._core import Verb, options_of

LAYERS = re.findall(r"^\| `src/(\w+)`", (REPOSITORY / "docs/architecture.md").read_text(), re.M)
SOURCES = {
    path.relative_to(REPOSITORY / "src").parts: re.sub(r"(?m)^\s*//.*", "", path.read_text())
    for path in (REPOSITORY / "src").rglob("*.[ch]*")
}
INCLUDES = [
    (own, tuple(header.split("/")))
    for own, code in SOURCES.items()
    for header in re.findall(r'^#include "(?!reshard/)(.+/.+)"', code, re.M)
]
OPTIONS = {row[0] for verb in Verb for row in options_of(verb)}


def files_with(pattern):
    return {own for own, code in SOURCES.items() if re.search(pattern, code)}


def layers_with(pattern):
    return {own[0] for own in files_with(pattern)}


def test_a_folder_depends_only_on_those_above_it():
    assert {own[0] for own in SOURCES} == set(LAYERS)
    assert not [
        (own, other) for own, other in INCLUDES if LAYERS.index(other[0]) > LAYERS.index(own[0])
    ]


def test_only_a_format_includes_its_own_files():
    of_formats = [(own, other) for own, other in INCLUDES if other[0] == "formats" and other[2:]]
    from_outside = {(own[0], other[2:]) for own, other in of_formats if own[:2] != other[:2]}
    # A drop-in stands for one framework's function, so it names that framework's driver.
    assert from_outside == {("compat", ("driver.h",))}


def test_only_a_format_compares_its_name():
    comparison = r"[!=]= k\w+Format\b|format\.name [!=]= \""
    assert {own[0] for own in files_with(comparison)} == {"formats"}
    assert all(len(own) > 2 for own in files_with(comparison))


def test_only_storage_touches_the_file_system():
    calls = r"filesystem::(?!path\b)|= std::filesystem;|<(fcntl|dirent|sys/stat)\.h>|fstream|fopen"
    assert layers_with(calls) == {"storage"}


def test_no_state_belongs_to_a_thread():
    assert not files_with(r"\bthread_local\b")


def test_only_the_command_spells_flags():
    flags = "|".join(name.replace("_", "-") for name in OPTIONS)
    assert layers_with(rf"--(no-)?({flags})(?![\w-])") == {"options", "cli"}


def test_each_option_that_a_message_can_name_is_in_the_table():
    named = set(re.findall(r'OptionName k\w+\{"(\w+)"', SOURCES["base", "message.h"]))
    assert named and named <= OPTIONS


def test_only_the_table_of_families_names_one():
    in_models = {own for own in files_with(r'"(llama|mistral|qwen2|qwen3)"') if own[0] != "state"}
    assert in_models == {("models", "families", "families.cc")}
