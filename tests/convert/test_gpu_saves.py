"""What only a GPU job writes, imitated by editing real CPU saves. Each is right or is refused."""

import io
import pickle
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from checks import assert_same_tensors, names_in, read_file, without_steps
from convert.trees import TARGETS, read_training_state, slots_of
from recipes.models import Tiny
from recipes.training import train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FULL = "fsdp/tiny-fsdp2-full"
WEIGHTS, OPTIMIZER = "in/pytorch_model_fsdp.bin", "in/optimizer.bin"
NESTED = "__bnb_optimizer_quant_state__"


def pickled_text(text):
    return pickle.BINUNICODE + len(text).to_bytes(4, "little") + text.encode()


def move_to_gpu(file, device):
    """Renames the device of the storages, of a DTensor's mesh and of a shard's placement."""
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    (name,) = (name for name in records if name.endswith("/data.pkl"))
    assert pickled_text("cpu") in records[name]
    records[name] = records[name].replace(pickled_text("cpu"), pickled_text(device))
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, data)


def edit(file, change):
    tree = torch.load(file)
    change(tree)
    torch.save(tree, file)


@pytest.mark.parametrize(
    "case", ["tiny-fsdp2-full", "ranks-accelerate-no-dcp-w2", "ranks-shardedtensor-w3"]
)
def test_tensors_that_were_on_gpus_load_without_one(reshard, cases, case):
    case = f"fsdp/{case}"
    files = sorted(cases.copy(case, "in").glob("[mop]*.[bp]*"))
    assert len(files) > 1
    for number, file in enumerate(files):
        move_to_gpu(file, f"cuda:{number}")
    reshard("convert", "in", "out", "--to", "fsdp-full", "--verify")
    assert_same_tensors(read_training_state("out", "fsdp-full")[0], cases.expected(case))


def test_an_async_save_from_pinned_memory(reshard):
    weights = Tiny().state_dict()
    dcp.async_save({"model": weights}, checkpoint_id="in", no_dist=True).result()
    metadata = dcp.FileSystemReader("in").read_metadata()
    for entry in metadata.state_dict_metadata.values():
        entry.properties.pin_memory = True
    Path("in/.metadata").write_bytes(pickle.dumps(metadata))
    reshard("convert", "in", "out", "--dp", 3)
    assert_same_tensors(read_training_state("out", "dcp")[0], weights)


@pytest.mark.parametrize("target", TARGETS)
def test_a_fused_adamw_with_a_tensor_for_its_rate_takes_the_same_next_step(reshard, target):
    def new_job(lr):
        model = Tiny()
        return model, torch.optim.AdamW(model.parameters(), lr=torch.tensor(lr), fused=True)

    job, resumed = new_job(0.01), new_job(0.5)
    train(*job, job[0].random_batch)
    weights, state = get_state_dict(*job)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id="in", no_dist=True)
    reshard("convert", "in", "out", "--to", target, "--dp", 3)
    weights, state = read_training_state("out", target)
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state)
    assert resumed[1].param_groups[0]["fused"]
    for model, optimizer in (job, resumed):
        torch.manual_seed(0)
        train(model, optimizer, model.random_batch, steps=1)
    assert_same_tensors(resumed[0].state_dict(), job[0].state_dict())


def test_the_loss_scale_is_carried_and_the_gpus_rng_state_is_named(reshard, cases):
    cases.copy(FULL, "in")
    scaler = torch.amp.GradScaler("cpu", init_scale=512.0).state_dict()
    torch.save(scaler, "in/scaler.pt")
    rng = {"step": 0, "torch_cuda_manual_seed": torch.zeros(16, dtype=torch.uint8)}
    torch.save(rng, "in/random_states_0.pkl")
    result = reshard("convert", "in", "out", "--to", "fsdp", "--dp", 3)
    assert torch.load("out/scaler.pt") == scaler
    assert "random_states_0.pkl" in result.stderr
    assert "random_states_0.pkl" not in names_in("out")


@pytest.mark.parametrize("target", TARGETS)
def test_transformer_engines_extra_state_stays_with_the_weights(reshard, cases, target):
    """It is a tensor of pickled bytes, empty outside FP8. Older releases give a stream or None."""
    cases.copy(FULL, "in")
    tensors = {
        "linear1._extra_state": torch.arange(7, dtype=torch.uint8),
        "linear2._extra_state": torch.empty(0, dtype=torch.uint8),
    }
    others = {"attention._extra_state": io.BytesIO(b"scales"), "norm._extra_state": None}
    edit(WEIGHTS, lambda weights: weights.update(tensors | others))
    reshard("convert", "in", "out", "--to", target, "--dp", 3, "--verify")
    with torch.serialization.safe_globals([io.BytesIO]):
        weights, _ = read_training_state("out", target)
    assert weights.pop("attention._extra_state").getvalue() == b"scales"
    assert weights.pop("norm._extra_state") is None
    assert_same_tensors(weights, cases.expected(FULL) | tensors)


class Float8Tensor:
    """Pickles as Transformer Engine's does."""

    __module__ = "transformer_engine"

    def __init__(self, rebuild):
        self.rebuild = rebuild

    @classmethod
    def _make_in_reduce_ex(cls, *parts):
        raise NotImplementedError

    def __reduce__(self):
        return self.rebuild, (torch.zeros(16, 16, dtype=torch.uint8), torch.ones(1))


def _make_float8_tensor_in_reduce_ex(*parts):
    raise NotImplementedError


@pytest.mark.parametrize(
    "rebuild", [_make_float8_tensor_in_reduce_ex, Float8Tensor._make_in_reduce_ex]
)
def test_an_fp8_weight_of_transformer_engine_is_refused(reshard, cases, monkeypatch, rebuild):
    package = types.ModuleType("transformer_engine")
    monkeypatch.setitem(sys.modules, package.__name__, package)
    for member in (Float8Tensor, _make_float8_tensor_in_reduce_ex):
        member.__module__ = package.__name__
        setattr(package, member.__name__, member)
    cases.copy(FULL, "in")
    edit(WEIGHTS, lambda weights: weights.update({"linear1.weight": Float8Tensor(rebuild)}))
    reshard.refuses("merge", "in", "out", saying=["'linear1.weight'", "Transformer Engine"])
    assert "linear2.weight" in reshard.merged("in", "--exclude", "linear1.weight")


def as_bitsandbytes(optimizer, share):
    """Its paged AdamW. `share` gives what one rank has of a moment."""
    for state in optimizer["state"].values():
        moments = {"state1": state.pop("exp_avg"), "state2": state.pop("exp_avg_sq")}
        state[NESTED] = {slot: share(moment).clone() for slot, moment in moments.items()}


def test_one_ranks_share_of_bitsandbytes_state_is_refused(reshard, cases):
    cases.copy(FULL, "in")
    edit(OPTIMIZER, lambda tree: as_bitsandbytes(tree, lambda whole: whole.flatten().chunk(2)[0]))
    saying = ["bitsandbytes", "linear1.weight", "--no-optimizer"]
    for target in TARGETS:
        reshard.refuses("convert", "in", "out", "--to", target, saying=saying)
    reshard.refuses("merge", "in", "out", "--part", "optimizer", saying=saying)
    reshard("convert", "in", "out", "--no-optimizer")
    assert_same_tensors(read_file("out/pytorch_model_fsdp.bin"), cases.expected(FULL))


def test_whole_bitsandbytes_state_is_read_but_is_not_offered_to_fsdp(reshard, cases):
    cases.copy(FULL, "in")
    edit(OPTIMIZER, lambda tree: as_bitsandbytes(tree, lambda whole: whole))
    reshard.refuses("convert", "in", "out", "--to", "fsdp", saying=["bitsandbytes", "cannot shard"])
    reshard("convert", "in", "out", "--to", "dcp")
    got = without_steps(slots_of(read_training_state("out", "dcp")[1]))[
        f"state.linear1.bias.{NESTED}"
    ]
    want = cases.expected(FULL, "optimizer")
    assert torch.equal(got["state2"], want["state.linear1.bias.exp_avg_sq"])
