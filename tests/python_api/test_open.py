"""reshard.open: a checkpoint as lazy mappings."""

import gc
import os
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import reshard
from checks import assert_same_tensors, bytes_of, list_cases, without_steps
from python_api.inputs import DTYPES, bytes_read, random_bits, source_options


def random_index(rng, shape):
    def term(size):
        if size and rng.random() < 0.3:
            return rng.randrange(-size, size)
        begin, end = (rng.choice([None, rng.randint(-size - 2, size + 2)]) for _ in range(2))
        return slice(begin, end, rng.choice([None, 1, 2, 3, 50]))

    terms = [term(size) for size in shape]
    begin, end = sorted(rng.randint(0, len(terms)) for _ in range(2))
    terms = rng.choice([terms, terms[:end], [*terms[:begin], ..., *terms[end:]]])
    if rng.random() < 0.3:
        terms.insert(rng.randint(0, len(terms)), None)
    return tuple(terms)


def assert_indexed_alike(lazy, tensor, index):
    want, array = tensor[index], lazy.numpy(index)
    assert_same_tensors({str(index): lazy.torch(index)}, {str(index): want})
    assert (f"torch.{array.dtype.name}", array.shape) == (str(want.dtype), want.shape)
    assert array.tobytes() == bytes_of(want).numpy().tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_indexing_gives_what_torch_gives(dtype):
    torch.manual_seed(0)
    rng = random.Random(dtype)
    tensors = {"dense": random_bits(dtype, 5, 7, 4), "strided": random_bits(dtype, 9, 6).t()[1:]}
    torch.save(tensors, "in.pt")
    for name, lazy in reshard.open("in.pt").model.items():
        for _ in range(60):
            assert_indexed_alike(lazy, tensors[name], random_index(rng, lazy.shape))


@pytest.mark.parametrize(
    "case", [case for case in list_cases() if case.parts], ids=lambda case: case.name
)
def test_every_format_gives_its_parts_whole_and_in_slices(cases, case):
    path, options = source_options(cases, case)
    checkpoint = reshard.open(path, framework="torch", **options)
    rng = random.Random(case.name)
    for part in case.parts:
        lazy, want = getattr(checkpoint, part), cases.expected(case.name, part)
        if part == "optimizer":
            lazy, want = without_steps(lazy), without_steps(want)
        assert_same_tensors({name: one[...] for name, one in lazy.items()}, want)
        for name, tensor in want.items():
            index = random_index(rng, tensor.shape)
            assert_same_tensors({name: lazy[name][index]}, {name: tensor[index]})


@pytest.fixture
def matrix():
    tensor = torch.randn(2048, 1024)
    save_file({"w": tensor}, "in.safetensors")
    return tensor


def test_a_tensor_describes_itself_and_converts_to_an_array(matrix):
    lazy = reshard.open("in.safetensors").model["w"]
    assert (lazy.shape, lazy.dtype, lazy.nbytes) == ((2048, 1024), "float32", matrix.nbytes)
    assert isinstance(lazy[0], np.ndarray)
    assert np.array_equal(np.asarray(lazy, dtype=np.float64), matrix.double())
    assert np.array_equal(lazy[np.int64(-1), :: 10**30], matrix[-1, :1])


def test_an_absent_part_is_empty_and_float32_weights_are_their_own_master(matrix):
    checkpoint = reshard.open("in.safetensors")
    assert (list(checkpoint.master), list(checkpoint.optimizer)) == (["w"], [])
    save_file({"w": matrix.bfloat16()}, "narrow.safetensors")
    assert not reshard.open("narrow.safetensors").master


@pytest.mark.parametrize(
    "index",
    [2048, -2049, (0, 0, 0), (..., ...), slice(None, None, -1), True, [1], 1.0, torch.tensor([1])],
    ids=str,
)
def test_an_index_that_cannot_be_served_is_an_index_error(matrix, index):
    with pytest.raises(IndexError):
        reshard.open("in.safetensors").model["w"][index]


@pytest.mark.parametrize("to", ["hf", "dcp", "fsdp-full"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_slice_reads_only_its_bytes(matrix, to):
    reshard.convert("in.safetensors", "out", to=to, dp=3 if to == "dcp" else None)
    before = bytes_read()
    rows = reshard.open("out", framework="torch").model["w"][650:750]
    assert rows.nbytes <= bytes_read() - before < rows.nbytes + 256 * 1024
    assert torch.equal(rows, matrix[650:750])


def test_a_tensor_outlives_its_checkpoint_and_the_working_folder(matrix, monkeypatch):
    lazy = reshard.open("in.safetensors").model["w"]
    gc.collect()
    monkeypatch.chdir("/")
    assert torch.equal(lazy.torch(), matrix)


def test_a_flipped_bit_is_refused_when_the_whole_tensor_is_read(cases):
    with pytest.raises(reshard.DamagedError):
        for lazy in reshard.open(cases.input("fsdp/bad-flipped-bit")).model.values():
            lazy[...]


def test_an_unknown_framework_is_refused(matrix):
    with pytest.raises(reshard.UsageError, match="jax"):
        reshard.open("in.safetensors", framework="jax")


@pytest.mark.parametrize("change", [shutil.copyfile, os.replace], ids=["in-place", "by-rename"])
def test_a_handle_raises_once_its_file_has_changed(change):
    torch.save({"weight": torch.ones(3)}, "in.pt")
    torch.save({"before": torch.zeros(9), "weight": torch.zeros(3)}, "next.pt")
    checkpoint = reshard.open("in.pt")
    assert checkpoint.model["weight"][...].tolist() == [1, 1, 1]
    change("next.pt", "in.pt")
    with pytest.raises(reshard.ReshardError):
        checkpoint.model["weight"][...]
    with pytest.raises(reshard.ReshardError, match="changed"):
        dict(checkpoint.optimizer)
