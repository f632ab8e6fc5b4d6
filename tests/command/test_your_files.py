"""A job removes, replaces and copies no more of a user's files than it must."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checks import REPOSITORY, names_in, snapshot
from command.inputs import HF_SHARDS, TRAINER, random_weights

ZERO = "deepspeed/zero2-dp4-bf16"
MEGATRON = "megatron/torch_tp2_llama"
JOBS = {
    "merge": (TRAINER, ["merge", "--max-shard-size", "8KB"]),
    "hf": (TRAINER, ["convert", "--to", "hf"]),
    "dcp": (TRAINER, ["convert", "--to", "dcp", "--dp", 3]),
    "fsdp": (TRAINER, ["convert", "--dp", 3]),
    "deepspeed": (ZERO, ["convert", "--dp", 3]),
    "megatron": (MEGATRON, ["convert", "--tp", 1, "--pp", 2]),
    "megatron-dist": (MEGATRON, ["convert", "--to", "megatron-dist"]),
}


@pytest.fixture
def step(reshard, cases):
    """A copy of the Trainer's checkpoint, in the folder `step`."""
    return cases.copy(TRAINER, "step", "checkpoint-3")


def files_in(folder):
    return {name: data for name, data in snapshot(folder).items() if data is not None}


def failing(calls, code):
    """An environment in which these system calls always fail."""
    settings = {"FAULT_CALLS": calls, "FAULT_AT": "1+", "FAULT": str(code)}
    return os.environ | settings | {"LD_PRELOAD": str(REPOSITORY / "build" / "libfaults.so")}


def test_force_spares_files_that_only_look_like_a_models(reshard, cases, step):
    (step / "tokenizer.json").write_text("{}")
    out = cases.copy(HF_SHARDS, "out")
    old = {str(path) for path in [*out.glob("model*"), *out.glob("*config.json")]}
    mine = ["data-00001-of-00001.safetensors", "model.fp16.safetensors", "vocab.txt", "lm.model"]
    for name in mine:
        (out / name).write_text("mine")
    report = reshard.json("convert", step, out, "--to", "hf", "--force")
    assert set(report["removed"]) == old
    assert [(out / name).read_text() for name in mine] == ["mine"] * len(mine)


def test_an_adapter_goes_beside_its_base(reshard, cases):
    base = files_in(cases.copy(HF_SHARDS, "out"))
    reshard("convert", cases.input("fsdp/trainer-lora-fsdp2"), "out", "--to", "hf", "--force")
    assert files_in("out").items() > base.items()


@pytest.mark.parametrize("job", JOBS)
def test_force_spares_a_users_file_in_any_folder_and_lists_all_that_goes(reshard, cases, job):
    case, words = JOBS[job]
    reshard(*words, cases.input(case), "out")
    old = {f"out/{name}" for name in files_in("out")}
    notes = [Path(folder, "notes.txt") for folder, _, _ in os.walk("out")]
    for file in notes:
        file.write_text("mine")
    report = reshard.json(*words, cases.input(case), "out", "--force")
    assert set(report["removed"]) == old
    assert {file.read_text() for file in notes} == {"mine"}


def test_a_rank_folder_that_must_go_but_has_a_users_file_is_refused(reshard, cases):
    reshard("convert", cases.input(MEGATRON), "out")
    job = ("convert", cases.input(MEGATRON), "out", "--tp", 1, "--force")
    mine = next(Path("out").rglob("mp_rank_01")) / "notes.txt"
    mine.write_text("mine")
    reshard.refuses(*job, saying=["notes.txt"])
    mine.unlink()
    reshard(*job)
    assert not mine.parent.exists()


def test_force_does_not_reach_through_a_link(reshard, cases, step):
    reshard("convert", step, "elsewhere")
    before = snapshot("elsewhere")
    Path("out").mkdir()
    Path("out/optimizer_0").symlink_to("../elsewhere/optimizer_0")
    reshard("convert", step, "out", "--dp", 3, "--force")
    assert snapshot("elsewhere") == before
    reshard("diff", step, "out")


def test_the_final_model_of_a_run_is_never_removed(reshard, cases, step):
    final = files_in(cases.copy(HF_SHARDS, "run"))
    (step / "config.json").write_text("{}")
    job = ("convert", step, "run", "--dp", 3, "--force")
    reshard.refuses(*job, saying=["another model", "config.json"])
    (step / "config.json").unlink()
    (step / "generation_config.json").unlink(missing_ok=True)
    reshard(*job)
    assert files_in("run").items() > final.items()


def test_a_part_of_the_input_that_is_not_read_is_not_replaced(reshard, step):
    job = ("convert", step, step / "optimizer_0", "--to", "dcp", "--no-optimizer", "--force")
    reshard.refuses(*job, saying=["never changed"])


@pytest.mark.parametrize("extra", [".notes", ".cache/x", "__7_0.distcp"])
def test_a_folder_with_more_than_was_merged_is_not_removed(reshard, step, extra):
    weights = step / "pytorch_model_fsdp_0"
    own = {str(path) for path in weights.iterdir()}
    (weights / extra).parent.mkdir(exist_ok=True)
    (weights / extra).write_text("mine")
    job = ("merge-weights", weights, "out", "--remove_checkpoint_dir")
    reshard.refuses(*job, saying=[Path(extra).parts[0]])
    shutil.move(weights / Path(extra).parts[0], "aside")
    assert set(reshard.json(*job)["removed"]) == own
    assert not weights.exists()


@pytest.mark.parametrize("job", [name for name in JOBS if name != "merge"])
def test_unknown_files_stay_behind_and_are_named(reshard, cases, job):
    case, words = JOBS[job]
    source = cases.copy(case, "in", "checkpoint-3" if case == TRAINER else ".")
    for name in ("wandb_key.txt", "data.json", "run.py"):
        (source / name).write_text('"secret"')
    notes = " ".join(reshard.json(*words, source, "out")["notes"])
    assert not any(b"secret" in data for data in files_in("out").values())
    assert all(name in notes for name in ("wandb_key.txt", "data.json", "run.py"))


@pytest.mark.parametrize("target", ["hf", "fsdp"])
def test_a_copy_is_no_more_open_than_its_original(reshard, cases, target):
    source = cases.copy(HF_SHARDS, "in")
    (source / "tokenizer.json").write_text("{}")
    for name in ("config.json", "tokenizer.json"):
        (source / name).chmod(0o640)
    reshard("convert", source, "out", "--to", target, "--dtype", "fp16", umask=0)
    for name in ("config.json", "tokenizer.json"):
        assert Path("out", name).stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("job", JOBS)
def test_resume_after_a_finished_job_changes_nothing(reshard, cases, job):
    case, words = JOBS[job]
    command = (*words, cases.input(case), "out", "--resume", "--verify")
    reshard(*command)
    times = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}
    report = reshard.json(*command)
    assert (report["kept_files"], report["removed"]) == (len(report["files"]), [])
    assert reshard(*command).stdout.startswith("an earlier job has already written")
    assert {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")} == times


def test_resume_does_not_take_another_model_of_the_same_size_for_finished(reshard):
    for seed in (0, 1):
        save_file(random_weights(seed), f"{seed}.safetensors")
    reshard("merge", "0.safetensors", "out")
    reshard.refuses("merge", "1.safetensors", "out", "--resume", saying=["--force"])


@pytest.mark.parametrize("job", JOBS)
def test_a_mount_that_cannot_rename_folders_takes_any_output(reshard, cases, job):
    case, words = JOBS[job]
    reshard(*words, cases.input(case), "local")
    bucket = failing("rename-folder fallocate", errno.EOPNOTSUPP)
    for options in ([], ["--force"]):
        reshard(*words, cases.input(case), "bucket", *options, env=bucket)
        assert snapshot("bucket") == snapshot("local")


def test_a_mount_that_cannot_rename_files_is_refused_before_any_write(reshard, cases):
    environment = failing("rename pwrite", errno.ENOSYS)
    result = reshard.run("merge", cases.input(TRAINER), "out", env=environment)
    assert result.returncode == 2
    assert "cannot be renamed" in result.stderr
    assert names_in(".") == []


@pytest.mark.parametrize("job", ["merge", "convert --to dcp", "merge-weights"])
def test_a_job_succeeds_only_once_its_output_is_on_the_disk(reshard, job):
    torch.save(random_weights(), "in.pt")
    broken_disk = failing("fsync", errno.EIO)
    assert reshard.run(*job.split(), "in.pt", "out", env=broken_disk).returncode == 2
    reshard(*job.split(), "in.pt", "out", "--no-sync", env=broken_disk)
