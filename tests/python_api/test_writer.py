"""dcp.Writer in one process, judged by torch's own reader."""

import io
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from checks import assert_same_tensors, names_in, snapshot
from python_api.inputs import blank, odd_tensors, random_bits
from reshard import UnsupportedError
from reshard.dcp import Writer


def read_by_torch(tree):
    dcp.load(tree, checkpoint_id="out")
    return tree


def test_every_dtype_and_layout_is_saved(memory):
    want = odd_tensors()
    dcp.save(want, storage_writer=Writer("out"))
    assert names_in("out") == [".metadata", "__0_0.distcp"]
    assert_same_tensors(read_by_torch(blank(want)), want)


@pytest.mark.parametrize("dtype", ["complex32", "float4_e2m1fn_x2"])
def test_a_rare_dtype_is_saved(dtype):
    want = {"w": random_bits(dtype, 4)}
    dcp.save(want, storage_writer=Writer("out"))
    got = read_by_torch({"w": random_bits(dtype, 4)})
    assert torch.equal(got["w"].view(torch.uint8), want["w"].view(torch.uint8))


def test_a_view_is_saved_without_the_rest_of_its_storage():
    dcp.save({"w": torch.randn(1000, 1000)[:, 3]}, storage_writer=Writer("out"))
    assert len(snapshot("out")["__0_0.distcp"]) < 10_000


def test_values_other_than_tensors_are_saved():
    want = {"step": 3, "names": ["a", None], "raw": b"", "nested": {"betas": (0.9, 0.99)}}
    dcp.save(want | {"stream": io.BytesIO(b"abc")}, storage_writer=Writer("out", sync_files=False))
    got = read_by_torch(dict.fromkeys([*want, "stream"]) | {"nested": {"betas": None}})
    assert got.pop("stream").getvalue() == b"abc"
    assert got == want


def test_async_save_writes_the_values_at_the_time_of_the_call():
    live = {"w": torch.ones(1000, 100)}
    saving = dcp.async_save(live, storage_writer=Writer("out"))
    live["w"].zero_()
    saving.result()
    assert read_by_torch(blank(live))["w"].all()


def test_a_second_save_replaces_the_first():
    dcp.save({"old": torch.randn(1000)}, storage_writer=Writer("out"))
    want = {"new": torch.randn(3)}
    with pytest.warns(UserWarning, match="existing checkpoint"):
        dcp.save(want, storage_writer=Writer("out"))
    assert names_in("out") == [".metadata", "__0_1.distcp"]
    assert_same_tensors(read_by_torch(blank(want)), want)


def test_an_earlier_save_stays_whole_until_the_new_one_is():
    class Interrupted(Writer):
        def finish(self, metadata, results):
            raise OSError("the disk is full")

    first, second = {"w": torch.randn(3)}, {"w": torch.randn(3)}
    dcp.save(first, storage_writer=Writer("out"))
    with warnings.catch_warnings(record=True):
        with pytest.raises(dcp.CheckpointException):
            dcp.save(second, storage_writer=Interrupted("out"))
        assert_same_tensors(read_by_torch(blank(first)), first)
        dcp.save(second, storage_writer=Writer("out"))
    assert_same_tensors(read_by_torch(blank(second)), second)
    assert len(list(Path("out").iterdir())) == 2


def test_without_overwrite_the_first_save_is_kept():
    dcp.save({"w": torch.randn(3)}, storage_writer=Writer("out"))
    before = snapshot()
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        dcp.save({"w": torch.randn(3)}, storage_writer=Writer("out", overwrite=False))
    assert snapshot() == before


def test_freed_memory_is_refused_before_the_first_save_is_touched():
    dcp.save({"w": torch.randn(3)}, storage_writer=Writer("out"))
    before, freed = snapshot(), torch.randn(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(dcp.CheckpointException), warnings.catch_warnings(record=True):
        dcp.save({"w": freed}, storage_writer=Writer("out"))
    assert snapshot() == before


def test_a_url_never_becomes_a_local_folder():
    with pytest.raises(UnsupportedError, match="URL"):
        Writer("store://bucket/step")
    assert names_in(".") == []
