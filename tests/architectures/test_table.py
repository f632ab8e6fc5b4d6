"""The compiled table is what the pinned transformers says. `make transformers-table` renews it."""

import random
import re

import pytest

from checks import REPOSITORY
from transformers_table import builds, patterns, text

TABLE = (REPOSITORY / "src/models/transformers/table.inc").read_text()


def test_it_is_of_the_installed_release_and_has_all_its_types():
    assert TABLE.startswith(text.HEADER)
    assert re.findall(r'^(?:\{|// )"([^"]+)"', TABLE, re.MULTILINE) == builds.model_types()


@pytest.mark.parametrize(
    "model_type", ["mixtral", "llava", "dinov2", *random.Random(0).sample(builds.model_types(), 8)]
)
def test_a_row_is_what_the_script_writes_now(model_type):
    assert text.row_for(model_type) in TABLE


@pytest.mark.parametrize("seed", range(20))
def test_rules_give_back_the_pairs_that_they_were_made_of(seed):
    generator = random.Random(seed)
    modules = {name: generator.choice([name, f"old.{name}", f"{name}_v1"]) for name in "abcd"}
    leaves = {name: generator.choice([name, f"{name}.inner", f"w{name}"]) for name in "xyz"}
    pairs = [
        (f"{module}.{layer}.{leaf}.weight", f"{modules[module]}.{layer}.{leaves[leaf]}.weight")
        for module in modules
        for layer in range(3)
        for leaf in leaves
    ]
    rules = patterns.rules_for(pairs)
    # The rules hold for layers that they were not made from.
    for live, file in ((a.replace(".2.", ".41."), b.replace(".2.", ".41.")) for a, b in pairs):
        assert patterns.to_file(rules, live) == file
        assert patterns.to_live(rules, file, patterns.FILE) == live
        assert patterns.to_live(rules, live, patterns.LIVE) == live
