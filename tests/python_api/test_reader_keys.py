"""How dcp.Reader matches the keys of a job with those of a checkpoint."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import reshard
from checks import assert_same_tensors
from python_api.inputs import blank, load, refusal

FILE = "in.safetensors"


def saved(sizes):
    tensors = {name: torch.randn(size) for name, size in sizes.items()}
    save_file(tensors, FILE)
    return tensors


def under(root, tree):
    for key in reversed(root):
        tree = {key: tree}
    return tree


@pytest.mark.parametrize("root", [(), ("model",), ("app", "model")], ids=str)
@pytest.mark.parametrize("inner_size", [3, (2, 5)], ids=str)
def test_names_that_begin_like_a_root_get_their_own_tensors(root, inner_size):
    want = saved({"w": 3, "model.w": inner_size, "app.model.w": inner_size})
    got = blank(want)
    load(under(root, got), FILE)
    assert_same_tensors(got, want)


def test_a_key_that_fits_two_weights_needs_model_key():
    want = saved({"w": 3, "model.w": 3})
    error = refusal({"model.w": torch.zeros(3)}, FILE)
    assert isinstance(error, reshard.AmbiguousError)
    assert "model_key" in str(error)
    for root, name in [("", "model.w"), ("model", "w")]:
        got = load({"model.w": torch.zeros(3)}, FILE, model_key=root)
        assert torch.equal(got["model.w"], want[name])


def test_a_missing_weight_is_not_taken_from_under_another_root():
    want = saved({"a": 3, "b": 3, "head": 3})
    error = refusal(blank(want) | {"model.head": torch.zeros(3)}, FILE)
    assert error.details == ["'model.head' is not in the checkpoint"]


def test_a_counter_is_not_taken_for_a_buffer_of_the_same_name():
    weights = {"w": torch.randn(3), "step": torch.tensor(1)}
    torch.save({"model": weights, "step": torch.tensor(2)}, "in.pt")
    got = load({"model": blank(weights), "step": torch.tensor(0)}, "in.pt", key="model")
    assert (got["model"]["step"], got["step"]) == (1, 2)
    assert isinstance(refusal(blank(weights), "in.pt", key="model"), reshard.AmbiguousError)


@pytest.mark.parametrize("path", ["in.pt", "in"])
def test_key_chooses_the_weights_that_the_model_gets(path):
    tree = {"model": {"w": torch.randn(3)}, "ema": {"w": torch.randn(3)}}
    torch.save(tree, "in.pt")
    dcp.save(tree, checkpoint_id="in")
    got = load({"model": blank(tree["ema"])}, path, key="ema", model_key="model")
    assert_same_tensors(got["model"], tree["ema"])


def test_any_other_root_must_be_named():
    want = saved({"w": 3})
    tree = {"nets": {"actor": blank(want)}}
    assert isinstance(refusal(tree, FILE), reshard.NotFoundError)
    assert_same_tensors(load(tree, FILE, model_key="nets.actor")["nets"]["actor"], want)


def test_wrappers_in_names_do_not_matter():
    want = saved({"_orig_mod.layer.w": 3})
    got = load({"layer._checkpoint_wrapped_module.w": torch.zeros(3)}, FILE)
    assert torch.equal(*got.values(), *want.values())


def test_one_error_lists_every_missing_name_and_wrong_shape_and_nothing_is_loaded():
    saved({"fits": 3, "longer": 3, "deeper": 3, "unwanted": 3})
    sizes = {"fits": 3, "a": 1, "longer": 4, "b": 1, "deeper": (3, 1)}
    tree = {name: torch.zeros(size) for name, size in sizes.items()}
    error = refusal(tree, FILE)
    assert isinstance(error, reshard.NotFoundError)
    assert sorted(error.details) == [
        "'a' is not in the checkpoint",
        "'b' is not in the checkpoint",
        "'deeper' has the shape [3], but [3, 1] is wanted",
        "'longer' has the shape [3], but [4] is wanted",
    ]
    assert all(line in str(error) for line in error.details)
    assert not tree["fits"].any()


def test_a_partial_load_skips_missing_names_but_not_wrong_shapes():
    want = saved({"w": 3})
    partial = {"strict": False, "planner": dcp.DefaultLoadPlanner(allow_partial_load=True)}
    got = load({"w": torch.zeros(3), "new": torch.ones(2)}, FILE, **partial)
    assert_same_tensors(got, want | {"new": torch.ones(2)})
    assert "shape" in str(refusal({"w": torch.zeros(4)}, FILE, **partial))


def test_a_tied_weight_is_served_under_all_of_its_names():
    want = saved({"embed": 3})
    got = load(
        {"model": {"embed": torch.zeros(3), "head": torch.zeros(3)}}, FILE, tied=[["head", "embed"]]
    )
    assert_same_tensors(got["model"], want | {"head": want["embed"]})


def test_the_head_that_a_config_ties_is_served(cases):
    path = cases.input("torch/hf-safetensors-tied")
    want = cases.expected("torch/hf-safetensors-tied")["model.embed_tokens.weight"]
    got = load({"lm_head.weight": torch.zeros_like(want)}, path)
    assert torch.equal(got["lm_head.weight"], want)
