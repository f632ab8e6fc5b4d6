"""AutoTP's fused weights are joined as they were cut, or refused by name."""

from collections.abc import Callable
from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors, read_file, without_steps
from zero.saved import MODEL_FILES, edit, model_file

CODEGEN = "deepspeed/autotp-codegen-tp2"
BIGCODE = "deepspeed/autotp-bigcode-tp2"
QKV = "transformer.h.0.attn.qkv_proj.weight"


def test_a_fused_weight_without_a_map_needs_a_rule(reshard, cases):
    source = cases.input("deepspeed/old-0.19-autotp-phi3-tp2")
    answers = source.parent / "expected" / "with-rules"
    for part in ("model", "optimizer"):
        got = reshard.merged(source, "--part", part, "--rules", answers / "rules.json")
        assert_same_tensors(without_steps(got), read_file(answers / f"{part}.safetensors"))
    unmatched = reshard.json("inspect", source, "--rules")["unmatched"]
    assert [name.split(".")[-2] for name in unmatched] == ["qkv_proj", "gate_up_proj"]
    reshard("convert", source, "out", "--dp", 3, "--verify")


def test_a_map_for_another_degree_is_neither_kept_nor_replaced_by_a_plain_cut(reshard, cases):
    reshard("convert", cases.input(BIGCODE), "one", "--tp", 1)
    assert "affine_map" not in model_file("one")["universal_checkpoint_info"]
    reshard.refuses("convert", "one", "out", "--tp", 2, saying=["c_attn", "--like"])
    reshard("convert", "one", "out", "--tp", 2, "--like", cases.input(BIGCODE))
    assert_same_tensors(model_file("out")["module"], model_file(cases.input(BIGCODE))["module"])


def test_rows_that_all_ranks_hold_must_be_equal(reshard, cases):
    def change_last_row(saved: dict) -> None:
        saved["module"]["transformer.h.0.attn.c_attn.weight"][-1] += 1

    edit(cases.copy(BIGCODE, "in"), "mp_rank_01" + MODEL_FILES, change_last_row)
    reshard.refuses("merge", "in", "out", saying=["c_attn", "mp_rank_01"])


def test_tensor_ranks_may_have_equal_slices_of_what_is_not_cut(reshard, cases):
    reshard("convert", cases.input(BIGCODE), "out", "--dp", 5, "--verify")
    first, second = (next(Path("out").rglob(f"*rank_0_mp_rank_0{rank}_optim*")) for rank in "01")
    assert first.read_bytes() == second.read_bytes()


def first_piece(**changes: object) -> Callable[[dict], None]:
    return lambda entry: entry["ranks"][0]["pieces"][0].update(changes)


HOSTILE: dict[str, Callable[[dict], object]] = {
    "negative offset": first_piece(source=[-32, [32, 1]]),
    "vast offset": first_piece(dest=[2**62, [32, 1]]),
    "overlap": first_piece(source=[32, [32, 1]]),
    "strides": first_piece(source=[0, [0, 1]]),
    "vast piece": first_piece(shape=[2**40, 2**40]),
    "scale": first_piece(scale=0.5),
    "text": first_piece(shape="all"),
    "gap": lambda entry: entry["ranks"][1]["pieces"].pop(),
    "lost rank": lambda entry: entry["ranks"].pop(1),
    "extra rank": lambda entry: entry["ranks"].update({2: entry["ranks"][0]}),
    "many pieces": lambda entry: entry["ranks"][0]["pieces"].extend(
        entry["ranks"][0]["pieces"] * 10_000
    ),
    "vast whole": lambda entry: entry.update(logical_shape=[2**50, 32]),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_bad_map_is_refused(reshard, cases, name):
    def spoil(saved: dict) -> None:
        maps = saved["universal_checkpoint_info"]["affine_map"]["params"]
        HOSTILE[name](next(entry for pattern, entry in maps.items() if "qkv" in pattern))

    edit(cases.copy(CODEGEN, "in"), MODEL_FILES, spoil)
    reshard.refuses("merge", "in", "out", saying=["mp_rank_00_model_states.pt", "affine_map", QKV])


def test_a_map_of_a_later_version_is_refused(reshard, cases):
    edit(
        cases.copy(CODEGEN, "in"),
        MODEL_FILES,
        lambda saved: saved["universal_checkpoint_info"]["affine_map"].update(version=2),
    )
    reshard.refuses("merge", "in", "out", saying=["affine_map", "version"])


def test_a_tied_head_stays_tied(reshard, cases):
    reshard("merge", cases.input(BIGCODE), "out.pt")
    got = torch.load("out.pt")
    assert got["lm_head.weight"].data_ptr() == got["transformer.wte.weight"].data_ptr()


def test_a_save_of_an_older_job_says_which_weights_it_cuts(reshard, cases):
    """Release 0.20 cuts the head, and 0.19 does not."""
    job = cases.input("deepspeed/old-0.19-autotp-codegen-tp2")
    reshard("convert", cases.input(CODEGEN), "out", "--like", job, "--verify")
    got, want = (model_file(at)["module"] for at in ("out", job))
    assert {name: one.shape for name, one in got.items()} == {
        name: one.shape for name, one in want.items()
    }
