"""The files that merge writes, as safetensors, torch and transformers read them."""

import json
import shutil
import struct
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from checks import assert_same_tensors, names_in, read_file, read_tensors, snapshot
from command.inputs import SHARDED, TRAINER, random_weights

FORMATS = [("safetensors", "model.safetensors"), ("torch", "pytorch_model.bin")]


@pytest.mark.parametrize(("output_format", "file"), FORMATS)
def test_a_small_model_is_one_file_under_its_usual_name(reshard, cases, output_format, file):
    reshard("merge", cases.input(SHARDED), "not/yet/there/", "--format", output_format)
    assert names_in("not/yet/there") == [file]


@pytest.mark.parametrize("file", ["a.safetensors", "a.bin", "a.pt", "a.pth", "new/модель 1.pt"])
def test_the_extension_chooses_the_format(reshard, cases, file):
    reshard("merge", cases.input(SHARDED), file)
    assert_same_tensors(read_file(file), cases.expected(SHARDED))


def test_an_extension_that_contradicts_the_format_is_refused(reshard, cases):
    args = ("merge", cases.input(SHARDED), "a.pt", "--format", "safetensors")
    reshard.refuses(*args, saying=["a.pt", "--format"])


def test_safetensors_carry_the_mark_that_transformers_wants(reshard, cases):
    reshard("merge", cases.input(SHARDED), "a.safetensors")
    with safe_open("a.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_outputs_get_the_permissions_of_the_umask(reshard, cases):
    reshard("merge", cases.input(SHARDED), "out", umask=0o027)
    assert Path("out").stat().st_mode & 0o777 == 0o750
    assert Path("out/model.safetensors").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("output_format", "file"), FORMATS)
def test_shards_keep_to_the_limit_and_the_index_finds_them(reshard, output_format, file):
    weights = random_weights() | {"large.weight": torch.randn(100)}
    torch.save(weights, "in.pt")
    reshard("merge", "in.pt", "out", "--format", output_format, "--max-shard-size", "150")

    index = json.loads(Path("out", f"{file}.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights.values())
    stem, extension = file.split(".")
    count = len(set(index["weight_map"].values()))
    files = [f"{stem}-{i:05}-of-{count:05}.{extension}" for i in range(1, count + 1)]
    assert names_in("out") == [*files, f"{file}.index.json"]
    shards = {name: read_file(Path("out", name)) for name in files}
    assert index["weight_map"] == {key: name for name in files for key in shards[name]}
    for shard in shards.values():
        assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= 150
    assert_same_tensors(read_tensors("out"), weights)
    assert_same_tensors(reshard.merged("out"), weights)


@pytest.mark.parametrize(("extra_elements", "files"), [(0, 1), (1, 3)])
def test_sharding_begins_past_five_gigabytes(reshard, extra_elements, files):
    half = 5_000_000_000 // 4 // 2
    first, second = torch.zeros(1).expand(half), torch.ones(1).expand(half + extra_elements)
    torch.save({"a.weight": first, "b.weight": second}, "in.pt")
    assert len(reshard.json("merge", "in.pt", "out", "--dry-run")["files"]) == files


def test_shards_cannot_go_to_one_file(reshard, cases):
    args = ("merge", cases.input(SHARDED), "a.safetensors", "--max-shard-size", "1kB")
    reshard.refuses(*args, saying=["--max-shard-size", "folder"])


@pytest.mark.parametrize("limit", ["5GB", "6kB"])
@pytest.mark.parametrize("output_format", ["safetensors", "torch"])
def test_from_pretrained_loads_a_merged_trainer_checkpoint(reshard, cases, output_format, limit):
    from transformers import AutoModelForCausalLM

    checkpoint = cases.input(TRAINER) / "checkpoint-3"
    reshard("merge", checkpoint, "out", "--format", output_format, "--max-shard-size", limit)
    shutil.copy(checkpoint / "config.json", "out")
    model, problems = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(problems.values()), problems
    assert_same_tensors(model.state_dict(), cases.expected(TRAINER))


@pytest.mark.parametrize("output_format", ["safetensors", "torch"])
def test_the_same_input_gives_the_same_bytes_with_any_threads(reshard, cases, output_format):
    for out, threads in (("one", 1), ("many", 16)):
        reshard("merge", cases.input(TRAINER), out, "--format", output_format, "--threads", threads)
    assert snapshot("one") == snapshot("many")


def test_torch_outputs_load_onto_the_meta_device(reshard, cases):
    reshard("merge", cases.input(SHARDED), "a.pt")
    got = torch.load("a.pt", map_location="meta")
    want = cases.expected(SHARDED)
    assert {name: got[name].shape for name in got} == {name: want[name].shape for name in want}


def test_a_dtype_that_safetensors_lacks_is_refused_by_name(reshard):
    weights = {"phase.weight": torch.randn(3, dtype=torch.complex128)}
    torch.save(weights, "in.pt")
    reshard.refuses("merge", "in.pt", "out", saying=["phase.weight", "complex128"])
    assert_same_tensors(reshard.merged("in.pt", "--format", "torch"), weights)


@pytest.fixture
def emptied_afterwards(tmp_path):
    """pytest keeps the folders of its last runs, which is no place for gigabytes."""
    yield
    for file in tmp_path.glob("*.pt"):
        file.unlink()


@pytest.mark.usefixtures("emptied_afterwards")
def test_a_torch_output_above_four_gibibytes_loads(reshard):
    size = 2**32 + 4096
    marks = {0: 1, 2**31 - 1: 2, 2**31: 3, 2**32 - 1: 4, 2**32: 5, size - 1: 6}
    header = {
        "a.weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        "b.weight": {"dtype": "U8", "shape": [3], "data_offsets": [size, size + 3]},
    }
    text = json.dumps(header).encode().ljust(248)
    with open("sparse.pt", "wb") as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        for offset, value in marks.items():
            file.seek(start + offset)
            file.write(bytes([value]))
        file.write(bytes([7, 8, 9]))

    reshard("merge", "sparse.pt", "large.pt")
    got = read_file("large.pt")
    assert got["a.weight"].shape == (size,)
    assert {offset: got["a.weight"][offset].item() for offset in marks} == marks
    assert got["a.weight"].view(torch.int64).count_nonzero() == len(marks)
    assert got["b.weight"].tolist() == [7, 8, 9]
    assert reshard.merged("large.pt", "--include", "b.*")["b.weight"].tolist() == [7, 8, 9]
