"""torch.save files, freshly written in each way that torch offers."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from checks import assert_same_tensors
from command.inputs import deflate, flip_bit_of, flip_bit_of_record, random_weights
from recipes.training import trained_net

every_protocol = pytest.mark.parametrize("protocol", [2, 3, 4, 5])
both_containers = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def save(tree, protocol, is_zip):
    torch.save(tree, "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)


@every_protocol
@both_containers
def test_weights_are_read_from_among_foreign_objects(reshard, protocol, is_zip):
    model, optimizer = trained_net(tied=True, buffers=True)
    tree = {
        "args": argparse.Namespace(path=Path("data"), seen={1, 2}, blob=b"\xff" * 300, big=2**80),
        "numpy": [np.arange(5.0), np.float32(2), bytearray(3)],
        "hook": MakesAFolder(),
        "optimizer": optimizer.state_dict(),
        "model": model.state_dict(),
    }
    save(tree, protocol, is_zip)
    assert_same_tensors(reshard.merged("in.pt"), model.state_dict())
    assert not Path("unpickled").exists()


@every_protocol
@both_containers
def test_a_pickled_module_gives_its_state_dict(reshard, protocol, is_zip):
    model, _ = trained_net(tied=True, buffers=True)
    model.register_buffer("cache", torch.randn(3), persistent=False)
    model.scratch = torch.randn(2, 2)
    save(model, protocol, is_zip)
    assert_same_tensors(reshard.merged("in.pt"), model.state_dict())


def test_a_pickled_module_under_a_key_gives_its_state_dict(reshard):
    shared = torch.nn.Linear(3, 3)
    model = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(3), shared, torch.nn.LSTM(3, 2))
    torch.save({"epoch": 1, "model": model}, "in.pt")
    assert_same_tensors(reshard.merged("in.pt"), model.state_dict())


@both_containers
def test_every_dtype_survives(reshard, is_zip):
    names = """float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz
        float8_e5m2fnuz float8_e8m0fnu int64 int32 int16 int8 uint64 uint32 uint16 uint8
        complex64 complex128""".split()  # noqa: SIM905
    data = torch.randint(256, (4, 48), dtype=torch.uint8)
    weights = {f"{name}.weight": data.clone().view(getattr(torch, name))[1:].t() for name in names}
    save(weights, 2, is_zip)
    assert_same_tensors(reshard.merged("in.pt", "--format", "torch"), weights)


def test_conjugate_and_negative_views_give_their_values(reshard):
    values = torch.randn(4, 3, dtype=torch.complex64)
    weights = {"a.weight": values.conj(), "b.weight": torch.randn(3, 2)._neg_view()}
    torch.save(weights, "in.pt")
    assert_same_tensors(reshard.merged("in.pt"), weights)


def test_thousands_of_tensors_keep_their_order(reshard):
    weights = {f"layers.{i}.weight": torch.tensor([i]) for i in range(2500, 0, -1)}
    torch.save(weights, "in.pt")
    got = reshard.merged("in.pt", "--format", "torch")
    assert list(got) == list(weights)
    assert_same_tensors(got, weights)


@pytest.mark.parametrize(
    ("writer", "name"), [(torch.save, "w.safetensors"), (save_file, "w.pt"), (torch.save, "w")]
)
def test_a_file_is_known_by_its_bytes_and_not_its_name(reshard, writer, name):
    writer(random_weights(), name)
    assert_same_tensors(reshard.merged(name), random_weights())


@pytest.fixture(scope="module")
def large_views(tmp_path_factory):
    """Views of a few megabytes, whose odd sizes fit no window or tile of the executor."""
    torch.manual_seed(0)
    base = torch.randn(1201, 1103)
    views = {
        "whole.weight": base,
        "transposed.weight": base.t(),
        "columns.weight": base[3:, 5:700],
        "steps.weight": base[::2, 1::3],
        "tall.weight": torch.randn(3, 200_003).t(),
        "wide.weight": torch.randn(200_003, 3).half().t(),
        "permuted.weight": torch.randn(67, 71, 73).double().permute(2, 0, 1),
        "channels_last.weight": torch.randn(33, 257, 9, 9).to(memory_format=torch.channels_last),
        "expanded.weight": torch.randn(701, 1).expand(701, 503),
        "overlapping.weight": torch.randn(2000).unfold(0, 601, 2),
        "bytes.weight": torch.randint(256, (1031, 1033), dtype=torch.uint8).t(),
    }
    folder = tmp_path_factory.mktemp("views")
    torch.save(views, folder / "zip.pt")
    torch.save(views, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    deflate(folder / "zip.pt", folder / "deflated.pt")
    return folder, views


@pytest.mark.parametrize("file", ["zip.pt", "legacy.pt", "deflated.pt"])
@pytest.mark.parametrize(("output_format", "threads"), [("safetensors", 1), ("torch", 3)])
def test_large_views_are_written_in_row_major_order(
    reshard, large_views, file, output_format, threads
):
    folder, views = large_views
    got = reshard.merged(folder / file, "--format", output_format, "--threads", threads)
    assert_same_tensors(got, views)


@pytest.mark.parametrize("file", ["zip.pt", "deflated.pt"])
def test_large_views_are_cast(reshard, large_views, file):
    folder, views = large_views
    want = {name: v.bfloat16() if v.is_floating_point() else v for name, v in views.items()}
    assert_same_tensors(reshard.merged(folder / file, "--dtype", "bf16", "--format", "torch"), want)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("args", [[], ["--dtype", "bf16"], ["--format", "torch"]], ids=str)
def test_a_flipped_bit_deep_in_a_large_tensor_fails_the_crc(reshard, is_transposed, args):
    weight = torch.randn(1201, 1103)
    torch.save({"weight": weight.t() if is_transposed else weight}, "in.pt")
    flip_bit_of("in.pt", weight, at_byte=4_000_001)
    reshard.refuses("merge", "in.pt", "out", *args, saying=["in.pt", "crc"])


def test_a_flipped_bit_in_a_deflated_record_is_refused(reshard):
    torch.save({"weight": torch.randn(500, 500)}, "stored.pt")
    deflate("stored.pt", "in.pt")
    flip_bit_of_record("in.pt", "/data/0", at_byte=600_000)
    reshard.refuses("merge", "in.pt", "out", saying=["in.pt"])


def test_a_flipped_bit_in_a_buffer_that_several_weights_share_fails_the_crc(reshard):
    flat = torch.randn(600_000)
    torch.save({f"{i}.weight": piece for i, piece in enumerate(flat.split(170_001))}, "in.pt")
    flip_bit_of("in.pt", flat, at_byte=1_500_000)
    reshard.refuses("merge", "in.pt", "out", saying=["in.pt", "crc"])


def test_a_flipped_bit_in_a_name_fails_the_crc(reshard):
    torch.save(random_weights(), "in.pt")
    path = Path("in.pt")
    path.write_bytes(path.read_bytes().replace(b"head.bias", b"head.bics"))
    reshard.refuses("merge", "in.pt", "out", saying=["in.pt", "crc"])
