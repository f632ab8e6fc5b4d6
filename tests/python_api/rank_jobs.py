"""What the ranks of test_real_ranks.py run: many scenarios in one launch, judged afterwards."""

import contextlib
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

import reshard
from checks import assert_same_tensors
from python_api.inputs import bytes_read, load, refusal
from recipes.answers import live_slots, live_weights
from recipes.sharding import trained_fsdp1, trained_fsdp2
from reshard.dcp import Writer

NET = {"depth": 1, "dim": 13, "hidden": 22}
FLATTENED = StateDictOptions(flatten_optimizer_state_dict=True)
LEARNING_RATE = 0.125
WORLD = 4

JOBS = {
    "fsdp2": partial(trained_fsdp2, **NET),
    "fsdp2-bf16": partial(trained_fsdp2, dtype=torch.bfloat16, **NET),
    "fsdp1": partial(trained_fsdp1, **NET),
    "fsdp2-tp": partial(trained_fsdp2, mesh={"fsdp": 2, "tp": 2}, **NET),
}
SOURCES = ["hf", "ranks", "full", "dcp", "titan", "app"]
SCENARIOS = [
    *(f"{job} loads {source}" for job in JOBS for source in SOURCES),
    *(f"{job} as {tree} loads full" for job in ("fsdp2", "fsdp1") for tree in ("titan", "app")),
    *(f"{job} saves for torch" for job in JOBS),
    "saves without collectives",
    "saves with idle ranks",
    "each rank reads only its shards",
    "every rank lists what does not fit",
]


def save_sources(folder):
    """One state of a job in each format, all written by torch."""
    model, optimizer = trained_fsdp2(**NET)
    optimizer.param_groups[0]["lr"] = LEARNING_RATE
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "dcp")
    for tree in ("titan", "app"):
        dcp.save(_state_of(model, optimizer, tree)[0], checkpoint_id=folder / tree)
    for name in ("hf", "ranks", "full"):
        (folder / name).mkdir(exist_ok=True)
    suffix = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(model.state_dict(), folder / "ranks" / f"model_{suffix}")
    torch.save(optimizer.state_dict(), folder / "ranks" / f"optim_{suffix}")
    full = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    answers = live_weights(model), live_slots(model, optimizer)
    if dist.get_rank() == 0:
        save_file(full[0], folder / "hf" / "model.safetensors")
        torch.save(full[0], folder / "full" / "pytorch_model_fsdp.bin")
        torch.save(full[1], folder / "full" / "optimizer.bin")
        torch.save(answers, folder / "answers.pt")


def run_scenarios(folder):
    """Leaves the traceback of each failure in a file named for the scenario."""

    @contextlib.contextmanager
    def scenario(name):
        with open(folder / f"{name}.{dist.get_rank()}.log", "w") as log:
            try:
                yield
            except (Exception, dcp.CheckpointException):
                traceback.print_exc(file=log)

    for name, make in JOBS.items():
        job = make()
        for source in SOURCES:
            with scenario(f"{name} loads {source}"):
                _loads(*job, folder / source, "weights" if source == "hf" else "plain")
        for tree in ("titan", "app") if name in ("fsdp2", "fsdp1") else ():
            with scenario(f"{name} as {tree} loads full"):
                _loads(*job, folder / "full", tree)
        with scenario(f"{name} saves for torch"):
            _saves(*job, folder / f"saved-{name}")
    with scenario("saves without collectives"):
        _saves(*JOBS["fsdp2"](), folder / "saved-apart", use_collectives=False)
    with scenario("saves with idle ranks"):
        dcp.save({"w": torch.ones(3)}, storage_writer=Writer(folder / "saved-one"))
        assert load({"w": torch.zeros(3)}, folder / "saved-one")["w"].all()
    with scenario("each rank reads only its shards"):
        _reads_only_its_shards(folder / "large.safetensors")
    with scenario("every rank lists what does not fit"):
        weights = get_state_dict(*trained_fsdp2(**NET | {"depth": 2, "vocab": 5}))[0]
        assert len(refusal(weights, folder / "dcp").details) == 7


def _state_of(model, optimizer, tree):
    """The tree that a job loads into, and a function that applies it to the job."""
    options = FLATTENED if tree == "titan" else None
    weights, state = get_state_dict(model, optimizer, options=options)
    whole = {
        "weights": weights,
        "plain": {"model": weights, "optimizer": state},
        "titan": {**weights, "optimizer": state},
        "app": {"app": {"model": weights, "optim": state}},
    }[tree]
    parts = {"model_state_dict": weights, "optim_state_dict": state, "options": options}
    return whole, partial(set_state_dict, model, optimizer, **parts)


def _forget(model, optimizer):
    optimizer.param_groups[0]["lr"] = 1.0
    slots = [slot for state in optimizer.state.values() for slot in state.values()]
    for tensor in [*model.parameters(), *slots]:
        tensor.detach().zero_()


def _loads(model, optimizer, path, tree):
    _forget(model, optimizer)
    whole, apply = _state_of(model, optimizer, tree)
    load(whole, path)
    apply()
    got = live_weights(model), live_slots(model, optimizer)
    dtype = next(model.parameters()).dtype
    weights, slots = (
        {name: one if name.endswith(".step") else one.to(dtype) for name, one in part.items()}
        for part in torch.load(path.parent / "answers.pt")
    )
    assert_same_tensors(got[0], weights)
    if tree != "weights":
        assert_same_tensors(got[1], slots)
        assert optimizer.param_groups[0]["lr"] == LEARNING_RATE
        assert all(state["step"] == 3 for state in optimizer.state.values())


def _saves(model, optimizer, path, **options):
    want = [
        {name: tensor.clone() for name, tensor in part.items()}
        for part in (live_weights(model), live_slots(model, optimizer))
    ]
    dcp.save(_state_of(model, optimizer, "plain")[0], storage_writer=Writer(path), **options)
    _forget(model, optimizer)
    whole, apply = _state_of(model, optimizer, "plain")
    # By default torch misreads its own FSDP1 saves where a rank has no shard of some tensor.
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
    dcp.load(whole, checkpoint_id=path, planner=planner)
    apply()
    got = live_weights(model), live_slots(model, optimizer)
    assert_same_tensors(got[0], want[0])
    assert_same_tensors(got[1], want[1])
    ours = reshard.open(path).model
    assert_same_tensors({name: lazy.torch() for name, lazy in ours.items()}, want[0])


def _reads_only_its_shards(path: Path):
    whole = torch.arange(2048 * 1024, dtype=torch.float32).view(2048, 1024)
    if dist.get_rank() == 0:
        save_file({"w": whole}, path)
    dist.barrier()
    shard = zeros(whole.shape, device_mesh=init_device_mesh("cpu", (WORLD,)), placements=[Shard(0)])
    before = bytes_read()
    load({"w": shard}, path)
    assert bytes_read() - before < whole.nbytes / WORLD + 256 * 1024
    assert torch.equal(shard.to_local(), whole.chunk(WORLD)[dist.get_rank()])
