"""dcp.Reader in one process: formats, tensors and values."""

import datetime
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

import reshard
from checks import assert_same_tensors, list_cases, without_steps
from python_api.inputs import blank, load, odd_tensors, refusal, source_options
from recipes.training import trained_net
from reshard.dcp import Reader

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2]
TITAN = "fsdp/dcp-titan-w2"


def load_everything(reader):
    """As torch's dcp_to_torch_save does."""
    tree = {}
    _load_state_dict(tree, reader, planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    return tree


@pytest.mark.parametrize(
    "case", [case for case in list_cases() if case.parts], ids=lambda case: case.name
)
def test_every_format_is_served(cases, case):
    path, options = source_options(cases, case)
    # A state dict has no key for master weights.
    want = {part: cases.expected(case.name, part) for part in case.parts if part != "master"}
    got = load({part: blank(tensors) for part, tensors in want.items()}, path, **options)
    for part, tensors in want.items():
        assert_same_tensors(got[part], tensors)


@pytest.mark.parametrize("case", ["tiny-fsdp2-sharded", "tiny-fsdp1-full", "ranks-dtensor-w3"])
def test_an_empty_state_dict_gets_the_model_and_the_optimizer(cases, case):
    tree = load_everything(Reader(cases.input(f"fsdp/{case}")))
    assert_same_tensors(tree["model"], cases.expected(f"fsdp/{case}"))
    slots = {
        f"state.{name}.{slot}": tensor
        for name, state in tree["optimizer"]["state"].items()
        for slot, tensor in state.items()
    }
    want = cases.expected(f"fsdp/{case}", "optimizer")
    assert_same_tensors(without_steps(slots), without_steps(want))
    assert set(tree["optimizer"]["param_groups"][0]["params"]) == set(tree["optimizer"]["state"])


def test_an_empty_state_dict_gets_the_tree_that_torch_gets(cases):
    path = cases.input("fsdp/dcp-app-state-w2")
    got, want = (load_everything(kind(path))["app"] for kind in (Reader, dcp.FileSystemReader))
    assert got["optim"].pop("param_groups") == want["optim"].pop("param_groups")
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_every_dtype_and_layout_is_loaded(memory):
    want = odd_tensors()
    want["windows"] = want["windows"][:20, :30]
    torch.save(want, "in.pt")
    assert_same_tensors(load(blank(want), "in.pt"), want)


def test_a_strided_target_is_filled_in_place_and_its_gaps_are_kept(memory):
    want = {"w": torch.randn(5, 7, 3), "z": torch.randn(4, dtype=torch.complex64)}
    torch.save(want, "in.pt")
    around = torch.zeros(3, 15, 5)
    targets = {"w": around[:, 1::2].permute(2, 1, 0), "z": torch.zeros_like(want["z"]).conj()}
    load(dict(targets), "in.pt")
    assert_same_tensors(targets, want)
    assert not around[:, ::2].any()


@pytest.mark.parametrize("saved", [*FLOATS, torch.int32, torch.bool], ids=str)
def test_casts_are_those_of_copy(memory, saved):
    torch.manual_seed(0)
    tensor = (torch.randn(200) * 30).to(saved)
    wanted = [*FLOATS, torch.float8_e4m3fn, torch.int64, torch.bool, torch.complex64]
    torch.save({str(dtype): tensor for dtype in wanted}, "in.pt")
    want = {str(dtype): tensor.to(dtype) for dtype in wanted}
    assert_same_tensors(load(blank(want), "in.pt"), want)


def test_autograd_notices_that_a_weight_was_loaded():
    torch.save({"w": torch.ones(3)}, "in.pt")
    weight = torch.zeros(3, requires_grad=True)
    loss = (weight * weight).sum()
    load({"w": weight}, "in.pt")
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_target_without_memory_of_its_own_is_refused():
    torch.save({"w": torch.randn(3, 4)}, "in.pt")
    assert "memory location" in str(refusal({"w": torch.zeros(4).expand(3, 4)}, "in.pt"))
    freed = torch.zeros(3, 4)
    freed.untyped_storage().resize_(0)
    assert "freed" in str(refusal({"w": freed}, "in.pt"))


def test_a_flipped_bit_is_refused(cases, memory):
    path = cases.input("fsdp/bad-flipped-bit")
    tensors = reshard.open(path).model
    tree = {name: torch.zeros(lazy.shape) for name, lazy in tensors.items()}
    assert isinstance(refusal(tree, path), reshard.DamagedError)


def test_the_values_of_a_torchtitan_step_are_loaded(cases):
    tree = {
        "dataloader": {"dp_rank_1": b""},
        "train_state": {"step": torch.tensor(0), "losses": None, "elapsed": None},
        "optimizer": {"param_groups.embed.weight.betas": None},
    }
    load(tree, cases.input(TITAN) / "step-3", strict=False)
    assert tree["dataloader"] == {"dp_rank_1": pickle.dumps({"sample": 8})}
    assert tree["optimizer"] == {"param_groups.embed.weight.betas": (0.9, 0.999)}
    state = tree["train_state"]
    assert (state["step"], state["elapsed"]) == (3, datetime.timedelta(seconds=5))
    state["losses"].seek(0)
    assert torch.load(state["losses"]) == [3.5, 2.25]


@pytest.fixture
def training():
    """A DCP of a model, its optimizer and plain state. Gives the first two."""
    weights, state = get_state_dict(*trained_net())
    tree = {"model": weights, "optimizer": state}
    plain = {"scaler": {}, "train_state": {"epoch": 2, "rng": torch.ones(3)}, "run": {"id": "a"}}
    dcp.save(tree | plain, checkpoint_id="in")
    return tree


def test_plain_state_beside_an_optimizer_is_loaded_in_place(training):
    plain = {"scaler": {}, "train_state": {"epoch": 0}, "run": {"id": ""}}
    load(training | plain, "in")
    assert plain == {"scaler": {}, "train_state": {"epoch": 2}, "run": {"id": "a"}}


def test_a_missing_member_of_plain_state_is_an_error(training):
    error = refusal(training | {"run": {"id": "", "seed": 0}}, "in")
    assert error.details == ["'run.seed' is not in the checkpoint"]


def test_an_optimizer_with_no_place_for_its_state_is_refused(training):
    training["optimizer"]["state"] = {}
    with pytest.raises(dcp.CheckpointException, match="state would not be loaded"):
        load(training | {"train_state": {"epoch": 0}, "run": {"id": ""}}, "in")


@pytest.mark.parametrize("path", ["in", "numbered", "numbered.pt"])
def test_an_optimizer_keyed_by_position_is_loaded(training, path):
    def new_tree():
        model, optimizer = trained_net()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    saved, tree = new_tree(), new_tree()
    dcp.save(saved, checkpoint_id="numbered")
    torch.save(saved, "numbered.pt")
    got, want = load(tree, path)["optimizer"], (training if path == "in" else saved)["optimizer"]
    assert got["param_groups"] == saved["optimizer"]["param_groups"]
    states = [list(optimizer["state"].values()) for optimizer in (got, want)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_damaged_optimizer_stops_only_a_job_that_wants_it(cases):
    case = "fsdp/tiny-fsdp2-sharded"
    (cases.copy(case, "in") / "optimizer_0" / "__1_0.distcp").unlink()
    assert_same_tensors(load(blank(cases.expected(case)), "in"), cases.expected(case))
    error = refusal({"optimizer": blank(cases.expected(case, "optimizer"))}, "in")
    assert "__1_0.distcp" in str(error)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("path", ["in.pt", "in"])
def test_no_pickle_of_the_checkpoint_is_run(path):
    tree = {"model": {"w": torch.randn(3)}, "hook": MakesAFolder()}
    torch.save(tree, "in.pt")
    dcp.save(tree, checkpoint_id="in")
    assert_same_tensors(load(blank(tree["model"]), path), tree["model"])
    assert isinstance(refusal({"hook": None}, path), reshard.UnsupportedError)
    assert not Path("ran").exists()


def test_a_reader_serves_again_after_an_error_and_follows_checkpoint_id():
    for number in (1.0, 2.0):
        torch.save({"w": torch.tensor(number)}, f"{number}.pt")
    reader, tree = Reader("1.0.pt"), {"w": torch.zeros(())}
    with pytest.raises(dcp.CheckpointException):
        dcp.load({"w": torch.zeros(2)}, storage_reader=reader)
    dcp.load(tree, storage_reader=reader)
    assert tree["w"] == 1
    dcp.load(tree, storage_reader=reader, checkpoint_id="2.0.pt")
    assert tree["w"] == 2


def test_a_weight_that_the_jobs_type_cannot_hold_is_refused():
    torch.save({"wide": torch.tensor([1.0, 1e5])}, "in.pt")
    with pytest.raises(dcp.CheckpointException, match=r"'wide'.*overflow"):
        load({"wide": torch.zeros(2, dtype=torch.float16)}, "in.pt")


def test_copies_that_differ_are_refused_by_the_reader_and_by_a_handle(cases):
    path = cases.input("megatron/bad_torch_replicas_differ")
    weights = reshard.open(path, framework="torch").model
    tree = {name: torch.empty(weight.shape) for name, weight in weights.items()}
    with pytest.raises(dcp.CheckpointException, match="differs between"):
        load(tree, path)
    with pytest.raises(reshard.DamagedError, match="differs between"):
        [weight[...] for weight in weights.values()]
