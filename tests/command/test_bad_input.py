"""Damage beyond that in the archives: exit 2, the file and the cause, and no output."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checks import assert_same_tensors
from command.inputs import HF_SHARDS, SHARDED, edited_metadata, random_weights, save_dcp
from recipes.make_damaged import replace_with_lfs_pointer, truncate

KEY = "model.linear1.weight"
LOCAL = "fsdp/tiny-fsdp1-local"

# A case, and one file that its model needs.
NEEDED_FILES = [
    (SHARDED, "pytorch_model_fsdp_0/.metadata"),
    (SHARDED, "pytorch_model_fsdp_0/__1_0.distcp"),
    ("fsdp/dcp-zstd-w2", "__1_0.distcp"),
    ("fsdp/dcp-safetensors-items-w2", "__1_0.distcp"),
    ("fsdp/dcp-rank-metadata-w2", "__1.metadata"),
    ("fsdp/dcp-hf-safetensors-w3", "shard-00002-model-00001-of-00001.safetensors"),
    ("fsdp/ranks-dtensor-w3", "model_world_size_3_rank_1.pt"),
    ("fsdp/fsdp1-local-state-w3", "pytorch_model_fsdp_rank1.bin"),
    ("fsdp/tiny-fsdp1-full", "pytorch_model_fsdp.bin"),
    ("torch/legacy", "model.pt"),
    (HF_SHARDS, "model-00001-of-00002.safetensors"),
    (HF_SHARDS, "model.safetensors.index.json"),
]


@pytest.mark.parametrize("keep", [0, 0.5, 0.99])
@pytest.mark.parametrize(("case", "file"), NEEDED_FILES)
def test_a_truncated_file_is_named(reshard, cases, case, file, keep):
    truncate(cases.copy(case, "in") / file, keep)
    reshard.refuses("merge", "in", "out", saying=[file])


@pytest.mark.parametrize(("case", "file"), NEEDED_FILES)
def test_a_git_lfs_pointer_is_named_as_one(reshard, cases, case, file):
    replace_with_lfs_pointer(cases.copy(case, "in") / file)
    reshard.refuses("merge", "in", "out", saying=[file, "lfs"])


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("fsdp/dcp-fsdp2-tp2", "__[013]_0.distcp"),
        ("fsdp/dcp-file-per-item-w2", "__1_*.distcp"),
        ("fsdp/ranks-dtensor-tp-2x2", "*_rank_[013].pt"),
        ("fsdp/fsdp1-local-state-w3", "*_rank[12].bin"),
        ("fsdp/fsdp1-local-state-w3", "*_rank[02].bin"),
        ("fsdp/ranks-accelerate-no-dcp-w2", "pytorch_model*_rank1.bin"),
        ("fsdp/dcp-rank-metadata-w2", "*.distcp"),
        ("fsdp/dcp-hf-safetensors-w3", "shard-0000[12]*"),
        ("torch/hf-bin-sharded", "*-0000[124]-*"),
    ],
)
def test_all_missing_files_are_named_at_once(reshard, cases, case, pattern):
    lost = list(cases.copy(case, "in").glob(pattern))
    assert lost
    for file in lost:
        file.unlink()
    reshard.refuses("merge", "in", "out", saying=[file.name for file in lost])


def test_a_link_whose_blob_is_gone_is_named(reshard, cases):
    shard = cases.copy(HF_SHARDS, "in") / "model-00002-of-00002.safetensors"
    shard.unlink()
    shard.symlink_to("../blobs/gone")
    reshard.refuses("merge", "in", "out", saying=[shard.name])


def test_a_rank_that_left_no_trace_shows_as_a_gap(reshard, cases):
    for file in list(cases.copy("fsdp/dcp-rank-metadata-w2", "in").glob("__1*")):
        file.unlink()
    reshard.refuses("merge", "in", "out", saying=["__0.metadata", "gap"])


def test_the_vocabulary_in_config_json_shows_that_no_rank_is_lost(reshard):
    embedding = torch.randn(8, 4)
    Path("in").mkdir()
    for rank, rows in enumerate(embedding.chunk(2)):
        places = {"model.embed_tokens.weight": {"saved_offsets": [4 * rank, 0]}}
        file = f"in/shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        save_file(dict.fromkeys(places, rows), file, {"DCP_SHARDING_INFO": json.dumps(places)})
    for tokens in (12, 8):
        reshard.refuses("merge", "in", "out", saying=["2 ranks", "--source-ranks 2"])
        Path("in/config.json").write_text(json.dumps({"vocab_size": tokens}))
    assert_same_tensors(reshard.merged("in"), {"model.embed_tokens.weight": embedding})


def test_a_gap_in_a_tensor_is_refused(reshard, cases):
    with edited_metadata(cases.copy(SHARDED, "in", inner="pytorch_model_fsdp_0")) as metadata:
        metadata.state_dict_metadata[KEY].chunks.pop()
    reshard.refuses("merge", "in", "out", saying=[".metadata", KEY, "gap"])


@pytest.mark.parametrize(("first_row", "cause"), [(7, "overlap"), (9, "outside")])
def test_a_misplaced_chunk_is_refused(reshard, cases, first_row, cause):
    old, new = torch.Size([8, 0]), torch.Size([first_row, 0])
    with edited_metadata(cases.copy(SHARDED, "in", inner="pytorch_model_fsdp_0")) as metadata:
        (chunk,) = (c for c in metadata.state_dict_metadata[KEY].chunks if c.offsets == old)
        chunk.offsets = new
        (index,) = (i for i in metadata.storage_data if (i.fqn, i.offset) == (KEY, old))
        metadata.storage_data[type(index)(KEY, new)] = metadata.storage_data.pop(index)
    reshard.refuses("merge", "in", "out", saying=[".metadata", KEY, cause])


@pytest.mark.parametrize(
    ("case", "other", "file"),
    [
        (SHARDED, "fsdp/fsdp1-uneven-w3", "pytorch_model_fsdp_0/__1_0.distcp"),
        ("fsdp/dcp-zstd-w2", "fsdp/dcp-w2-torch214", "__1_0.distcp"),
        (
            "fsdp/ranks-dtensor-tp-2x2",
            "fsdp/ranks-dtensor-tp-torch26",
            "model_world_size_4_rank_2.pt",
        ),
        ("fsdp/ranks-dtensor-w3", "fsdp/ranks-shardedtensor-w3", "model_world_size_3_rank_1.pt"),
        ("fsdp/fsdp1-local-state-w3", "fsdp/fsdp1-local-nested-w3", "pytorch_model_fsdp_rank1.bin"),
    ],
)
def test_a_file_from_another_checkpoint_is_named(reshard, cases, case, other, file):
    shutil.copy(cases.input(other) / file, cases.copy(case, "in") / file)
    reshard.refuses("merge", "in", "out", saying=[Path(file).name])


def test_items_of_another_dtype_than_the_metadata_say_are_refused(reshard):
    save_dcp({"weight": torch.ones(4, 4, dtype=torch.float16)}, "in")
    save_dcp({"weight": torch.ones(4, 4, dtype=torch.bfloat16)}, "other")
    shutil.copy("other/__0_0.distcp", "in")
    reshard.refuses("merge", "in", "out", saying=["__0_0.distcp", "bfloat16"])


def test_shards_that_swapped_names_are_refused(reshard, cases):
    first, second = sorted(cases.copy(HF_SHARDS, "in").glob("*.safetensors"))
    first.rename("aside")
    second.rename(first)
    Path("aside").rename(second)
    reshard.refuses("merge", "in", "out", saying=["index.json", "lacks"])


def test_stale_files_that_no_metadata_name_are_left_out_aloud(reshard, cases):
    folder = cases.copy(SHARDED, "in", inner="pytorch_model_fsdp_0")
    (folder / "__2_0.distcp").write_text("from an earlier save")
    assert "__2_0.distcp" in reshard("merge", "in", "out").stderr
    assert_same_tensors(reshard.merged("in"), cases.expected(SHARDED))


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_index_cannot_name_a_file_outside_its_folder(reshard, is_absolute):
    save_file(random_weights(), "outside.safetensors")
    path = str(Path("outside.safetensors").resolve()) if is_absolute else "../outside.safetensors"
    Path("in").mkdir()
    index = {"weight_map": dict.fromkeys(random_weights(), path)}
    Path("in/model.safetensors.index.json").write_text(json.dumps(index))
    reshard.refuses("merge", "in", "out", saying=["index.json", path])


def test_metadata_cannot_name_an_absolute_path(reshard):
    save_dcp(random_weights(), "in")
    outside = str(Path("in/__0_0.distcp").rename("outside.distcp").resolve())
    with edited_metadata("in") as metadata:
        for place in metadata.storage_data.values():
            place.relative_path = outside
    reshard.refuses("merge", "in", "out", saying=[".metadata", outside])


@pytest.mark.parametrize(
    "text",
    [
        '{"_flat_param": [["linear1.weight", [16, 16]]]}',
        '{"block._flat_param": [["weight", [544]]]}',
        '{"_flat_param": [["a", [272]], ["a", [272]]]}',
        '{"_flat_param": [["a", [-16, -34]]]}',
        '["linear1.weight"]',
        "{",
    ],
)
def test_shapes_that_do_not_describe_the_buffer_are_refused(reshard, cases, text):
    Path("shapes.json").write_text(text)
    args = ("merge", cases.input(LOCAL), "out", "--shapes", "shapes.json")
    reshard.refuses(*args, saying=["shapes.json"])


def test_checksums_can_be_waived(reshard, cases):
    report = reshard.json("merge", cases.input("fsdp/bad-flipped-bit"), "out", "--no-checksums")
    assert (report["tensors"], report["checked_bytes"]) == (4, 0)
