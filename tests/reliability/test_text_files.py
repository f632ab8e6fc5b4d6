"""The text files that users edit or copy, as editors and other systems leave them."""

import json
from pathlib import Path

import pytest

from checks import assert_same_tensors

VARIANTS = {
    "mark": lambda text: ("\ufeff" + text).encode(),
    "crlf": lambda text: (text + "\n").replace("\n", "\r\n").encode(),
    "blank-lines": lambda text: f"\n {text} \n\n".encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}
LITTER = [".DS_Store", "._{}", "{}~", ".{}.swp", "#{}#", "Thumbs.db"]
CASES = [
    "deepspeed/zero2-dp2-two-tags",
    "deepspeed/universal-from-zero2",
    "fsdp/fsdp1-local-nested-w3",
    "fsdp/trainer-llama-tied-fsdp2",
    "megatron/dist_tp2_pp2_llama",
    "megatron/meta_llama2_mp2",
    "megatron/ms_gpt3_tp2",
    "megatron/torch_tp2_llama",
    "torch/hf-safetensors-sharded",
    "torch/hf-safetensors-tied",
]


@pytest.fixture(params=CASES)
def check(request, reshard, cases):
    """Copies a case here, with a rules file; then checks that it still gives its answer."""
    name = request.param
    cases.copy(name, "case", inner="..")
    description = cases.description(name)
    Path("case/rules.json").write_text(json.dumps({"version": 1, "rules": []}, indent=2))
    args = description["path"], *description.get("args", []), "--rules", "rules.json"

    def assert_unchanged():
        assert_same_tensors(reshard.merged(*args, cwd="case"), cases.expected(name))
        reshard("verify", *args, cwd="case")

    return assert_unchanged


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_way_that_text_is_saved_changes_nothing(check, variant):
    for path in [*Path("case").rglob("*.json"), *Path("case").rglob("latest*")]:
        path.write_bytes(VARIANTS[variant](path.read_text()))
    check()


def test_litter_is_ignored(check):
    for path in list(Path("case/input").rglob("*")):
        for pattern in LITTER:
            path.with_name(pattern.format(path.name)).write_bytes(b"\0\5\x16\7litter")
    check()
