"""Finding the weights from whatever path the user has."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checks import assert_same_tensors, read_tensors, without_steps
from command.inputs import HF_SHARDS, SHARDED, TRAINER, random_weights, save_dcp

FULL = "fsdp/tiny-fsdp1-full"
LOCAL = "fsdp/fsdp1-local-state-w3"
VERL = "fsdp/ranks-dtensor-w3"


def save_steps(*steps, pattern="run/checkpoint-{}/pytorch_model_fsdp_0"):
    """Each step's weights are seeded by its number."""
    for step in steps:
        save_dcp({"model": random_weights(step)}, pattern.format(step))


@pytest.mark.parametrize(
    ("case", "inner"),
    [
        (TRAINER, ""),
        (TRAINER, "checkpoint-3/"),
        (TRAINER, "checkpoint-3/pytorch_model_fsdp_0"),
        (TRAINER, "checkpoint-3/pytorch_model_fsdp_0//"),
        (TRAINER, "checkpoint-3/pytorch_model_fsdp_0/.metadata"),
        (TRAINER, "checkpoint-3/pytorch_model_fsdp_0/__1_0.distcp"),
        (TRAINER, "checkpoint-3/optimizer_0/.."),
        (FULL, "pytorch_model_fsdp.bin"),
        (LOCAL, "pytorch_model_fsdp_rank2.bin"),
        (VERL, "model_world_size_3_rank_1.pt"),
        (HF_SHARDS, "model.safetensors.index.json"),
        (HF_SHARDS, "model-00002-of-00002.safetensors"),
        ("torch/hf-safetensors-tied", "model.safetensors"),
        ("fsdp/dcp-hf-safetensors-w3", "shard-00002-model-00001-of-00001.safetensors"),
        ("torch/plain", ""),
    ],
)
def test_any_part_of_a_checkpoint_leads_to_all_of_it(reshard, cases, case, inner):
    assert_same_tensors(reshard.merged(f"{cases.input(case)}/{inner}"), cases.expected(case))


@pytest.mark.parametrize(
    ("case", "inner"),
    [
        (SHARDED, "optimizer_0"),
        (SHARDED, "pytorch_model_fsdp_0"),
        (FULL, "optimizer.bin"),
        (VERL, "optim_world_size_3_rank_0.pt"),
        ("fsdp/ranks-accelerate-no-dcp-w2", "optimizer_0_rank1.bin"),
    ],
)
def test_the_optimizer_is_found_from_an_inner_path(reshard, cases, case, inner):
    got = reshard.merged(cases.input(case) / inner, "--part", "optimizer")
    assert_same_tensors(without_steps(got), cases.expected(case, "optimizer"))


def test_an_optimizer_folder_is_never_taken_for_weights(reshard, cases):
    folder = cases.input(SHARDED) / "optimizer_0"
    reshard.refuses("merge", folder, "out", saying=["--part optimizer"])


@pytest.mark.parametrize(
    ("inside", "path"),
    [
        ("", "."),
        ("checkpoint-3", "./"),
        ("checkpoint-3", "pytorch_model_fsdp_0"),
        ("checkpoint-3/pytorch_model_fsdp_0", "."),
        ("checkpoint-3/pytorch_model_fsdp_0", ".."),
        ("checkpoint-3/pytorch_model_fsdp_0", ".metadata"),
        ("checkpoint-3/optimizer_0", "../pytorch_model_fsdp_0"),
    ],
)
def test_relative_paths_find_the_model_and_its_optimizer(reshard, cases, inside, path):
    cwd = cases.input(TRAINER) / inside
    assert_same_tensors(reshard.merged(path, cwd=cwd), cases.expected(TRAINER))
    got = reshard.merged(path, "--part", "optimizer", cwd=cwd)
    assert_same_tensors(without_steps(got), cases.expected(TRAINER, "optimizer"))


@pytest.mark.parametrize("name", ["my run (2)", "训练 é", "lr=1e-4,[a]*{}%s", "optimizer study"])
def test_odd_folder_names_are_just_names(reshard, cases, name):
    cases.copy(TRAINER, name)
    assert name in reshard("merge", name, f"{name} out").stderr
    assert_same_tensors(read_tensors(f"{name} out"), cases.expected(TRAINER))


def link_like_the_hub_cache(source, repository):
    """Files are blobs named by their hashes, and only links in a snapshot have the real names."""
    snapshot = Path(repository, "snapshots", "0123abcd")
    Path(repository, "blobs").mkdir(parents=True)
    for file in filter(Path.is_file, source.rglob("*")):
        blob = Path(repository, "blobs", hashlib.sha256(file.read_bytes()).hexdigest())
        shutil.copy(file, blob)
        link = snapshot / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path(*[".."] * (len(link.parts) - 2), "blobs", blob.name))
    return snapshot


@pytest.mark.parametrize(
    ("case", "file"),
    [
        (HF_SHARDS, "model-00001-of-00002.safetensors"),
        ("torch/hf-safetensors-tied", "model.safetensors"),
        (SHARDED, "pytorch_model_fsdp_0/.metadata"),
    ],
)
def test_the_hugging_face_cache_is_read_through_its_links(reshard, cases, case, file):
    snapshot = link_like_the_hub_cache(cases.input(case), "models--org--name")
    for path in ("models--org--name", snapshot, snapshot / file):
        assert_same_tensors(reshard.merged(path), cases.expected(case))


def test_a_link_to_the_only_step_is_not_a_second_checkpoint(reshard):
    save_steps(5)
    Path("run/last").symlink_to("checkpoint-5")
    Path("run/loop").symlink_to(".")
    Path("run/broken").symlink_to("nowhere")
    assert_same_tensors(reshard.merged("run"), random_weights(5))
    assert_same_tensors(reshard.merged("run/last"), random_weights(5))


@pytest.mark.parametrize("link", ["best", "last"])
def test_a_tag_can_name_a_link_or_its_target(reshard, link):
    save_steps(5, 10)
    Path("run", link).symlink_to("checkpoint-5")
    for tag in (link, "checkpoint-5"):
        assert_same_tensors(reshard.merged("run", "--tag", tag), random_weights(5))


def test_a_link_to_the_highest_step_does_not_hide_it_from_latest(reshard):
    save_steps(5, 10)
    Path("run/best").symlink_to("checkpoint-10")
    assert_same_tensors(reshard.merged("run", "--tag", "latest"), random_weights(10))


def test_several_steps_get_a_list(reshard):
    save_steps(9, 10)
    saying = ["--tag checkpoint-9", "--tag checkpoint-10", "--tag latest"]
    reshard.refuses("merge", "run", "out", saying=saying)
    reshard.refuses("merge", "run", "out", "--tag", "checkpoint-1", saying=saying[:2])
    assert_same_tensors(reshard.merged("run", "--tag", "checkpoint-9"), random_weights(9))


@pytest.mark.parametrize(
    "pattern",
    [
        "run/checkpoint-{}/pytorch_model_fsdp_0",
        "run/checkpoint/step-{}",
        "run/global_step_{}/actor",
        "run/checkpoints/checkpoint_{}/pytorch_model_fsdp_0",
    ],
)
def test_latest_is_the_highest_number_and_not_the_newest_or_last_name(reshard, pattern):
    save_steps(100, 9, 20, pattern=pattern)
    assert_same_tensors(reshard.merged("run", "--tag", "latest"), random_weights(100))


def test_latest_does_not_choose_between_two_runs(reshard):
    save_steps(100, pattern="runs/seed1/checkpoint-{}")
    save_steps(5, pattern="runs/seed2/checkpoint-{}")
    reshard.refuses("merge", "runs", "out", "--tag", "latest", saying=["seed1", "seed2"])


def test_an_unfinished_latest_step_is_not_passed_over_in_silence(reshard):
    save_steps(1, 2)
    Path("run/checkpoint-2/pytorch_model_fsdp_0/.metadata").unlink()
    reshard.refuses("merge", "run", "out", "--tag", "latest", saying=["checkpoint-2", ".metadata"])


def test_a_tag_picks_a_step_of_a_run_that_was_not_sharded(reshard):
    for step in (9, 10):
        Path(f"run/checkpoint-{step}").mkdir(parents=True)
        save_file(random_weights(step), f"run/checkpoint-{step}/model.safetensors")
    assert_same_tensors(reshard.merged("run", "--tag", "latest"), random_weights(10))
    assert_same_tensors(reshard.merged("run", "--tag", "checkpoint-9"), random_weights(9))


def test_latest_is_a_step_and_not_an_export_above_the_steps(reshard):
    for step, folder in ((0, "run"), (9, "run/checkpoint-9"), (10, "run/checkpoint-10")):
        Path(folder).mkdir()
        save_file(random_weights(step), f"{folder}/model.safetensors")
    assert_same_tensors(reshard.merged("run", "--tag", "latest"), random_weights(10))


def test_actor_and_critic_get_a_list(reshard, cases):
    cases.copy(VERL, "step/actor")
    cases.copy("fsdp/ranks-shardedtensor-w3", "step/critic")
    reshard.refuses("merge", "step", "out", saying=["--tag actor", "--tag critic"])
    assert_same_tensors(reshard.merged("step", "--tag", "actor"), cases.expected(VERL))


def test_loose_files_get_a_list(reshard):
    Path("run").mkdir()
    torch.save(random_weights(1), "run/best.pt")
    torch.save(random_weights(2), "run/last.ckpt")
    reshard.refuses("merge", "run", "out", saying=["--tag best.pt", "--tag last.ckpt"])
    assert_same_tensors(reshard.merged("run", "--tag", "best.pt"), random_weights(1))


@pytest.mark.parametrize("export", ["run", "run/checkpoint-5"])
def test_the_training_checkpoint_wins_over_an_export_and_says_so(reshard, export):
    save_steps(5)
    save_file(random_weights(0), f"{export}/model.safetensors")
    notes = reshard("merge", "run", "out").stderr
    assert_same_tensors(read_tensors("out"), random_weights(5))
    assert "reading run/checkpoint-5/pytorch_model_fsdp_0" in notes
    assert any("left out" in line and "model.safetensors" in line for line in notes.splitlines())
    assert_same_tensors(reshard.merged(f"{export}/model.safetensors"), random_weights(0))


@pytest.mark.parametrize("case", [SHARDED, FULL, LOCAL])
def test_the_names_from_before_accelerate_0_25_are_known(reshard, cases, case):
    for path in list(cases.copy(case, "in").glob("pytorch_model_fsdp*")):
        path.rename(path.with_name(path.name.replace("_fsdp", "")))
    assert_same_tensors(reshard.merged("in"), cases.expected(case))
    got = reshard.merged("in", "--part", "optimizer")
    assert_same_tensors(without_steps(got), cases.expected(case, "optimizer"))


@pytest.mark.parametrize(
    ("first", "second", "old", "new"),
    [
        (SHARDED, "fsdp/fsdp1-uneven-w3", "_0", "_1"),
        (FULL, "fsdp/tiny-fsdp2-full", ".bin", "_1.bin"),
        ("fsdp/ranks-accelerate-no-dcp-w2", "fsdp/ranks-accelerate-no-dcp-w2", "_0_", "_1_"),
    ],
)
def test_model_index_picks_a_model_with_its_optimizer(reshard, cases, first, second, old, new):
    cases.copy(first, "in")
    for path in list(cases.copy(second, "second").glob("[op]*")):
        path.rename(Path("in", path.name.replace(old, new)))
    assert_same_tensors(reshard.merged("in"), cases.expected(first))
    assert_same_tensors(reshard.merged("in", "--model-index", 1), cases.expected(second))
    got = reshard.merged("in", "--model-index", 1, "--part", "optimizer")
    assert_same_tensors(without_steps(got), cases.expected(second, "optimizer"))
    assert "pytorch_model_fsdp_1" in reshard("merge", "in", "out").stderr
    reshard.refuses("merge", "in", "other", "--model-index", 2, saying=["--model-index 2"])


def test_a_second_local_model_takes_its_shapes_from_the_second_optimizer(reshard, cases):
    cases.copy(SHARDED, "in")
    cases.copy(LOCAL, "in/optimizer_1", inner="optimizer_0")
    for file in cases.input(LOCAL).glob("*.bin"):
        shutil.copy(file, Path("in", file.name.replace("_rank", "_1_rank")))
    assert_same_tensors(reshard.merged("in", "--model-index", 1), cases.expected(LOCAL))


def test_a_path_with_no_checkpoint_is_refused(reshard):
    Path("empty").mkdir()
    Path("notes.txt").write_text("not a checkpoint\n")
    reshard.refuses("merge", "absent", "out", saying=["absent", "no such"])
    reshard.refuses("merge", "empty", "out", saying=["empty", "no checkpoint"])
    reshard.refuses("merge", "notes.txt", "out", saying=["notes.txt"])


def test_one_ranks_file_is_not_taken_for_the_model(reshard):
    Path("step").mkdir()
    for rank in range(2):
        torch.save({"module": random_weights(rank)}, f"step/mp_rank_0{rank}_model_states.pt")
    for path in ("step", "step/mp_rank_00_model_states.pt"):
        reshard.refuses("merge", path, "out", saying=["2 ranks", "--source-ranks"])
        job = ("merge", path, "out", "--source-ranks", 2)
        reshard.refuses(*job, saying=["mp_rank_01", "--rules"])


@pytest.mark.parametrize(
    "pattern", ["epoch=1-step={}.ckpt", "checkpoint-{}.pth.tar", "step={}-loss=0.{}.ckpt"]
)
def test_latest_finds_the_step_anywhere_in_a_files_name(reshard, pattern):
    Path("run").mkdir()
    for step in (100, 9, 20):
        torch.save(random_weights(step), Path("run", pattern.format(step, 1000 - step)))
    assert_same_tensors(reshard.merged("run", "--tag", "latest"), random_weights(100))
