"""Layouts that the archives lack, or that are too large for them, saved by three real ranks."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from checks import assert_same_tensors, read_tensors, without_steps
from command.inputs import random_weights
from command.rank_recipes import LOCAL_SETUPS, large_tensors, save_all
from recipes.ranks import launch

LARGE = [
    "dcp",
    "zstd",
    "safetensors",
    "hf-groups",
    "hf-uneven-groups",
    "hf-consolidated",
    "per-rank",
]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(save_all, world=3, timeout_s=300, folder=folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def large():
    return large_tensors()


@pytest.mark.parametrize("layout", LARGE)
def test_large_shards_in_any_dimension_are_joined(reshard, saves, large, layout):
    assert_same_tensors(reshard.merged(saves / layout), large)


def test_the_empty_files_of_idle_ranks_belong_to_the_save(reshard, saves):
    shutil.copytree(saves / "idle", "in")
    assert sum(path.stat().st_size == 0 for path in Path("in").iterdir()) == 5
    assert reshard.json("verify", "in")["problems"] == []
    assert reshard.json("inspect", "in")["ranks"] == 3
    assert "left out" not in reshard("merge", "in", "out", "--source-ranks", 3).stderr
    assert_same_tensors(read_tensors("out"), {"w": torch.arange(6.0)})


def test_empty_files_beside_stale_ones_are_not_counted_as_ranks(reshard, saves):
    shutil.copytree(saves / "dcp", "in")
    Path("in/__3_0.distcp").write_bytes(b"from a save on five ranks")
    Path("in/__4_0.distcp").touch()
    assert reshard.json("inspect", "in")["ranks"] == 3


@pytest.mark.parametrize("layout", ["dcp", "zstd", "per-rank"])
@pytest.mark.parametrize("threads", [1, 5])
def test_large_shards_are_cast_into_torch_shards(reshard, saves, large, layout, threads):
    args = ("--dtype", "fp16", "--format", "torch", "--max-shard-size", "4MB", "--threads", threads)
    want = {name: tensor.half() for name, tensor in large.items()}
    assert_same_tensors(reshard.merged(saves / layout, *args), want)


@pytest.mark.parametrize("layout", ["dcp", "zstd"])
@pytest.mark.parametrize("name", ["columns.weight", "transposed.weight"])
def test_a_flipped_bit_in_a_large_column_shard_is_refused(reshard, saves, layout, name):
    shutil.copytree(saves / layout, "in")
    places = dcp.FileSystemReader("in").read_metadata().storage_data
    place = [place for index, place in places.items() if index.fqn == f"model.{name}"][-1]
    file = Path("in", place.relative_path)
    data = bytearray(file.read_bytes())
    data[place.offset + place.length * 2 // 3] ^= 1
    file.write_bytes(data)
    reshard.refuses("merge", "in", "out", saying=[file.name])


def test_a_lost_file_of_a_hugging_face_group_is_refused(reshard, saves):
    lost = "shard-00003-model-00002-of-00003.safetensors"
    shutil.copytree(saves / "hf-groups", "in", ignore=shutil.ignore_patterns(lost))
    reshard.refuses("merge", "in", "out", saying=[lost])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("groups", [1, 3])
def test_the_hugging_face_writer_without_save_distributed_is_read(reshard, groups):
    weights = random_weights()
    mapping = {name: 1 + i % groups for i, name in enumerate(weights)}
    writer = dcp.HuggingFaceStorageWriter("in", fqn_to_index_mapping=mapping)
    dcp.save(weights, storage_writer=writer, no_dist=True)
    assert_same_tensors(reshard.merged("in"), weights)


@pytest.mark.parametrize("setup", LOCAL_SETUPS)
def test_local_files_take_their_shapes_from_the_optimizer_folder(reshard, saves, setup):
    answers = torch.load(saves / f"{setup}.answers")
    assert_same_tensors(reshard.merged(saves / setup), answers["model"])
    got = reshard.merged(saves / setup, "--part", "optimizer")
    assert_same_tensors(without_steps(got), answers["optimizer"])


@pytest.mark.parametrize("setup", ["local-flat", "local-orig"])
def test_local_files_with_no_shapes_anywhere_are_refused(reshard, saves, setup):
    shutil.copytree(saves / setup, "in", ignore=shutil.ignore_patterns("optimizer_0"))
    reshard.refuses("merge", "in", "out", saying=["--shapes"])


def test_replicas_that_differ_are_refused_unless_the_first_is_asked_for(reshard, saves):
    checkpoint = saves / "drifted-weight"
    saying = ["copied.weight", "rank_0.pt", "rank_1.pt", "--replicas first"]
    reshard.refuses("merge", checkpoint, "out", saying=saying)
    result = reshard("merge", checkpoint, "out", "--replicas", "first", "--quiet")
    assert "copied.weight" in result.stderr
    want = {"rows.weight": torch.ones(6, 2), "copied.weight": torch.zeros(2, 3)}
    assert_same_tensors(read_tensors("out"), want)


def test_a_buffer_that_differs_is_taken_from_the_first_rank_with_a_warning(reshard, saves):
    assert "running_mean" in reshard("merge", saves / "drifted-buffer", "out", "--quiet").stderr
    want = {"rows.weight": torch.ones(6, 2), "running_mean": torch.zeros(2, 3)}
    assert_same_tensors(read_tensors("out"), want)
