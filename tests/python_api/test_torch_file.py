"""The package's torch.save, judged by torch.load."""

import collections
from pathlib import Path

import pytest
import torch

import reshard
from checks import assert_same_tensors, names_in, read_file, snapshot
from python_api.inputs import odd_tensors
from recipes.training import trained_net
from reshard import _torch_file


def test_every_dtype_and_layout_is_saved(memory):
    want = odd_tensors()
    _torch_file.save(want, "out.bin")
    assert names_in(".") == ["out.bin"]
    assert_same_tensors(read_file("out.bin"), want)


def test_tensors_that_shared_memory_share_it_again():
    base = torch.zeros(4, 4)
    _torch_file.save({"base": base, "row": base[1]}, "out.bin")
    got = torch.load("out.bin")
    got["row"].fill_(1)
    assert got["base"].sum() == 4


def test_state_dicts_keep_their_values_and_metadata():
    model, optimizer = trained_net(buffers=True)
    _torch_file.save([model.state_dict(), optimizer.state_dict()], Path("out.bin"))
    weights, state = read_file("out.bin")
    assert isinstance(weights, collections.OrderedDict)
    assert weights._metadata == model.state_dict()._metadata
    assert state["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(state["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def test_a_file_is_replaced_also_by_a_value_without_tensors():
    _torch_file.save(torch.randn(1000), "out.bin")
    _torch_file.save({"step": 3}, "out.bin")
    assert read_file("out.bin") == {"step": 3}


def test_one_storage_under_two_dtypes_is_refused_and_the_old_file_stays():
    _torch_file.save({}, "out.bin")
    before, floats = snapshot(), torch.randn(4)
    with pytest.raises(reshard.UnsupportedError):
        _torch_file.save([floats, floats.view(torch.int32)], "out.bin")
    assert snapshot() == before
