"""--to dcp: the job's own keys, the cut into chunks, and the dialect of torch 2.0."""

import datetime
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from checks import assert_same_tensors, without_steps
from command.inputs import SHARDED, save_dcp
from convert.trees import read_dcp, slots_of
from recipes.models import Net

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def fresh_job():
    model = Net(depth=1)
    return model, torch.optim.AdamW(model.parameters(), lr=0.5)


def assert_resumed(model, optimizer, cases, case):
    weights, state = get_state_dict(model, optimizer)
    assert_same_tensors(weights, cases.expected(case))
    want = without_steps(cases.expected(case, "optimizer"))
    assert_same_tensors(without_steps(slots_of(state)), want)
    assert {float(slots["step"]) for slots in state["state"].values()} == {3}


def test_the_tutorials_app_state_loads(reshard, cases):
    case = "fsdp/dcp-app-state-w2"
    reshard("convert", cases.input(case), "out", "--dp", 3)
    model, optimizer = fresh_job()

    class AppState:
        def state_dict(self):
            return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

        def load_state_dict(self, state):
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
            )

    dcp.load({"app": AppState()}, checkpoint_id="out")
    assert_resumed(model, optimizer, cases, case)
    assert optimizer.param_groups[0]["lr"] == 0.01


def test_a_torchtitan_job_loads_with_its_own_keys(reshard, cases):
    case = "fsdp/dcp-titan-w2"
    reshard("convert", cases.input(case), "out", "--dp", 3)
    model, optimizer = fresh_job()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, state = get_state_dict(model, optimizer, options=options)
    # A scheduler adds initial_lr to its optimizer, and the saved one has none.
    scheduler = torch.optim.lr_scheduler.LinearLR(fresh_job()[1], total_iters=99)
    step = torch.tensor(0, dtype=torch.int32)
    tree = weights | {
        "optimizer": state,
        "lr_scheduler": scheduler.state_dict(),
        "dataloader": {"dp_rank_1": b""},
        "train_state": {"step": step, "ntokens_seen": 0, "losses": io.BytesIO(), "elapsed": None},
    }
    dcp.load(tree, checkpoint_id="out")
    set_state_dict(
        model,
        optimizer,
        model_state_dict=weights,
        optim_state_dict=tree["optimizer"],
        options=options,
    )
    assert_resumed(model, optimizer, cases, case)
    assert tree["lr_scheduler"] == read_dcp(cases.input(case) / "step-3")["lr_scheduler"]
    assert pickle.loads(tree["dataloader"]["dp_rank_1"]) == {"sample": 8}
    counters = tree["train_state"]
    assert (counters["step"], counters["ntokens_seen"]) == (3, 444)
    assert counters["elapsed"] == datetime.timedelta(seconds=5)
    assert torch.load(io.BytesIO(counters["losses"].getvalue())) == [3.5, 2.25]


@pytest.mark.parametrize("ranks", [1, 3, 5, 64])
def test_tensors_are_cut_as_fsdp_cuts_them_without_empty_chunks(reshard, ranks):
    weights = {f"rows{rows}": torch.randn(rows, 3) for rows in (1, 2, 7, 16, 37)}
    save_dcp({"model": weights}, "in")
    reshard("convert", "in", "out", "--dp", ranks)
    stored = dcp.FileSystemReader("out").read_metadata().state_dict_metadata
    for name, tensor in weights.items():
        chunks = sorted(stored[f"model.{name}"].chunks, key=lambda chunk: chunk.offsets)
        assert [chunk.sizes for chunk in chunks] == [part.shape for part in tensor.chunk(ranks)]
    assert_same_tensors(read_dcp("out")["model"], weights)


def test_the_metadata_names_nothing_that_old_releases_lack(reshard, cases):
    reshard("convert", cases.input(SHARDED), "out", "--to", "dcp")
    opcodes = list(pickletools.genops(Path("out/.metadata").read_bytes()))
    assert max(opcode.proto for opcode, _, _ in opcodes) == 2
    names = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    assert "torch.distributed._shard.sharded_tensor.metadata TensorProperties" in names
    assert not [name for name in names if name.endswith("StorageMeta")]
    keys = dcp.FileSystemReader("out").read_metadata().state_dict_metadata
    assert [key for key in keys if "param_groups" in key] == ["optimizer.param_groups"]


@pytest.mark.parametrize("has_names", [False, True])
def test_an_optimizer_keeps_the_spelling_that_its_job_asks_for(reshard, has_names):
    def tree(fill):
        keys = ["b", "a"] if has_names else [0, 1]
        state = {key: {"step": int(fill), "exp_avg": torch.full((4, 2), fill)} for key in keys}
        groups = [{"lr": torch.tensor(fill), "params": keys}]
        weights = {name: torch.full((4, 2), fill) for name in "ba"}
        return {"model": weights, "optim": {"state": state, "param_groups": groups}}

    save_dcp(tree(3.0), "in")
    reshard("convert", "in", "out", "--dp", 2)
    got, want = tree(0.0), tree(0.0)
    dcp.load(got, checkpoint_id="out")
    dcp.load(want, checkpoint_id="in")
    assert repr(got) == repr(want) != repr(tree(0.0))
