"""merge-weights, side by side with accelerate's own."""

import re
from pathlib import Path

import pytest
import torch
from accelerate.utils import merge_fsdp_weights

from checks import assert_same_tensors, names_in, read_file, snapshot
from command.inputs import SHARDED, TRAINER, random_weights, save_dcp

MODEL = "pytorch_model_fsdp_0"
UNSAFE = "--unsafe_serialization"
REMOVE = "--remove_checkpoint_dir"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def assert_same_tree(got, want):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert_same_tensors({"leaf": got}, {"leaf": want})
    elif isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            assert_same_tree(got[key], want[key])
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same_tree(*pair)
    else:
        assert got == want


def assert_does_as_accelerate(reshard, folder, is_safe):
    merge_fsdp_weights(folder, "theirs", safe_serialization=is_safe)
    reshard("merge-weights", folder, "ours", *([] if is_safe else [UNSAFE]))
    assert names_in("ours") == names_in("theirs")
    (name,) = names_in("theirs")
    assert_same_tree(read_file(Path("ours", name)), read_file(Path("theirs", name)))


@pytest.mark.parametrize("is_safe", [True, False], ids=["safetensors", "torch"])
@pytest.mark.parametrize(
    ("case", "inner"),
    [
        (SHARDED, MODEL),
        ("fsdp/fsdp1-uneven-w3", MODEL),
        ("fsdp/fsdp2-uneven-bf16-w3", MODEL),
        ("fsdp/fsdp1-compiled-prefix", MODEL),
        ("fsdp/dcp-old-torch21", MODEL),
        (TRAINER, f"checkpoint-3/{MODEL}"),
        ("fsdp/trainer-lora-fsdp2", f"checkpoint-3/{MODEL}"),
        ("fsdp/dcp-odd-tensors-w3", ""),
    ],
)
def test_a_model_folder_gives_what_accelerate_gives(reshard, cases, case, inner, is_safe):
    assert_does_as_accelerate(reshard, cases.input(case) / inner, is_safe)


@pytest.mark.parametrize(
    ("case", "inner"),
    [
        (SHARDED, "optimizer_0"),
        ("fsdp/fsdp1-uneven-w3", "optimizer_0"),
        ("fsdp/dcp-old-torch23", "optimizer_0"),
        (TRAINER, "checkpoint-3/optimizer_0"),
        ("fsdp/dcp-fsdp2-tp2", ""),
        ("fsdp/dcp-app-state-w2", ""),
    ],
)
def test_a_tree_with_an_optimizer_gives_what_accelerate_gives(reshard, cases, case, inner):
    assert_does_as_accelerate(reshard, cases.input(case) / inner, is_safe=False)


@pytest.mark.parametrize("is_safe", [True, False], ids=["safetensors", "torch"])
def test_weights_saved_without_a_wrapping_key_give_what_accelerate_gives(reshard, is_safe):
    save_dcp(random_weights(), "in")
    assert_does_as_accelerate(reshard, "in", is_safe)


def test_an_optimizer_folder_cannot_be_safetensors_and_the_way_out_is_named(reshard, cases):
    folder = cases.input(SHARDED) / "optimizer_0"
    with pytest.raises(ValueError, match="invalid"):
        merge_fsdp_weights(folder, "theirs")
    reshard.refuses("merge-weights", folder, "ours", saying=[UNSAFE])


@pytest.mark.parametrize("folder", ["steps", "ema"])
def test_hints_offer_no_option_that_the_command_lacks(reshard, folder):
    for step in (1, 2):
        save_dcp({"model": random_weights()}, f"steps/checkpoint-{step}/{MODEL}")
    save_dcp({"model": random_weights(), "ema": random_weights()}, "ema")
    error = reshard.refuses("merge-weights", folder, "out", saying=[folder])
    offered = set(re.findall(r"--[a-z_-]+", error))
    known = set(re.findall(r"--[a-z_-]+", reshard("merge-weights", "--help").stdout))
    assert offered <= known or re.search(r"reshard merge(?!-)", error), error


def test_the_output_may_be_the_folder_that_holds_the_checkpoint(reshard, cases):
    before = snapshot(cases.copy(SHARDED, "step"))
    reshard("merge-weights", f"step/{MODEL}", "step")
    assert_same_tensors(read_file("step/model.safetensors"), cases.expected(SHARDED))
    Path("step/model.safetensors").unlink()
    assert snapshot("step") == before


@pytest.mark.parametrize(
    ("name", "other", "args"),
    [
        ("model.safetensors", "pytorch_model.bin", []),
        ("pytorch_model.bin", "model.safetensors", [UNSAFE]),
    ],
)
def test_an_earlier_output_is_replaced_by_rename_and_nothing_else_is_touched(
    reshard, cases, name, other, args
):
    Path("out").mkdir()
    Path("out", name).write_text("earlier")
    Path("out", other).write_text("other")
    with Path("out", name).open() as earlier:
        result = reshard("merge-weights", cases.input(SHARDED) / MODEL, "out", *args)
        assert earlier.read() == "earlier"
    assert_same_tensors(read_file(Path("out", name)), cases.expected(SHARDED))
    assert Path("out", other).read_text() == "other"
    assert other in result.stderr


@pytest.mark.parametrize("slash", ["", "/"])
@pytest.mark.parametrize("out", ["step", "step/merged", f"step/{MODEL}_merged"])
def test_removal_takes_the_given_folder_and_no_more(reshard, cases, out, slash):
    before = snapshot(cases.copy(SHARDED, "step"))
    reshard("merge-weights", f"step/{MODEL}{slash}", out, REMOVE)
    assert_same_tensors(read_file(f"{out}/model.safetensors"), cases.expected(SHARDED))
    after = snapshot("step")
    assert before.keys() - after.keys() == {name for name in before if name.startswith(MODEL)}


@pytest.mark.parametrize("out", ["in", "in/", "in/new/deeper", "./in/../in/out", "link", "link/x"])
def test_removal_is_refused_when_the_output_is_inside(reshard, cases, out):
    cases.copy(SHARDED, "in", inner=MODEL)
    Path("link").symlink_to("in")
    reshard.refuses("merge-weights", "in", out, REMOVE, saying=["inside"])


def test_removal_is_refused_when_the_output_is_reached_only_through_the_source(reshard, cases):
    cases.copy(SHARDED, "in", inner=MODEL)
    Path("elsewhere").mkdir()
    Path("in/out").symlink_to("../elsewhere")
    reshard.refuses("merge-weights", "in", "in/out", REMOVE, saying=["inside"])


@pytest.mark.parametrize("case", [SHARDED, "fsdp/dcp-fsdp2-tp2"])
def test_removal_is_refused_when_it_would_lose_the_optimizer(reshard, cases, case):
    cases.copy(case, "in")
    reshard.refuses("merge-weights", "in", "out", REMOVE, saying=["cannot be removed"])


def test_removal_is_refused_for_a_link(reshard, cases):
    cases.copy(SHARDED, "in", inner=MODEL)
    Path("link").symlink_to("in")
    reshard.refuses("merge-weights", "link/", "out", REMOVE, saying=["link"])


def test_a_failed_crc_keeps_the_source_and_the_earlier_output(reshard, cases):
    cases.copy("fsdp/bad-flipped-bit", "step")
    Path("step/model.safetensors").write_text("earlier")
    reshard.refuses("merge-weights", f"step/{MODEL}", "step", REMOVE, saying=["crc"])


def test_a_failed_write_keeps_the_source(reshard, cases):
    cases.copy(SHARDED, "in", inner=MODEL)
    reshard.limited("-f 1").refuses("merge-weights", "in", "out", REMOVE, saying=["too large"])


def test_a_dry_run_removes_nothing(reshard, cases):
    cases.copy(SHARDED, "in", inner=MODEL)
    before = snapshot()
    assert "would remove" in reshard("merge-weights", "in", "out", REMOVE, "--dry-run").stderr
    assert snapshot() == before


def test_a_folder_that_holds_other_files_too_is_not_removed(reshard):
    save_dcp({"model": {"weight": torch.ones(2)}}, "in")
    Path("in/notes.txt").write_text("mine")
    reshard.refuses("merge-weights", "in", "out", "--remove_checkpoint_dir", saying=["notes.txt"])


@pytest.mark.parametrize("command", ["merge", "merge-weights"])
def test_flat_buffers_in_a_dcp_are_not_passed_off_as_weights(reshard, command):
    save_dcp({"model": {"layer._flat_param": torch.ones(8)}}, "in")
    reshard.refuses(command, "in", "out", saying=["layer._flat_param", "flat buffer"])
