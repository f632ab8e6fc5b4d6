"""Training jobs under accelerate. Starting ranks is slow, so one launch runs many jobs."""

import contextlib
import gc

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import load_fsdp_model, load_fsdp_optimizer

from recipes.answers import live_slots, live_weights
from recipes.make_accelerate import fsdp_accelerator
from recipes.models import Net
from recipes.ranks import launch
from recipes.training import adamw, train

STEPS = 3
GLOBAL_BATCH = 12


def _run_all(jobs, folder):
    """Calls each of `jobs` in `folder`, and saves what they return on rank 0 as results.pt."""
    results = {}
    # accelerate misreads a path that has "optimizer" anywhere in it, so the jobs' are relative.
    with contextlib.chdir(folder):
        for key, job in jobs.items():
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            # Preparing a model collects garbage, which takes long among torch's own objects.
            gc.freeze()
            try:
                results[key] = job()
            except BaseException as error:
                raise RuntimeError(f"the job {key} failed") from error
        if dist.get_rank() == 0:
            torch.save(results, "results.pt")


def results_of(jobs, world, folder):
    """Runs `jobs`, a dict of functions, on `world` ranks. Returns their results by key."""
    launch(_run_all, world, jobs=jobs, folder=folder, timeout_s=300)
    return torch.load(folder / "results.pt", weights_only=False)


def prepare(version, kind, model, new_optimizer, **plugin_options):
    accelerator = fsdp_accelerator(
        version,
        kind,
        auto_wrap_policy="TRANSFORMER_BASED_WRAP",
        transformer_cls_names_to_wrap=["Block"],
        **plugin_options,
    )
    if version == 2:
        return accelerator, *accelerator.prepare(model, new_optimizer(model))
    # FSDP1 replaces the parameters, so the optimizer must be built afterwards.
    model = accelerator.prepare(model)
    return accelerator, model, accelerator.prepare(new_optimizer(model))


def create_slots(version, kind, model, optimizer):
    """FSDP1 asks a DCP only for the slots that the optimizer already has."""
    if (version, kind) == (1, "SHARDED"):
        train(model, optimizer, model.random_batch, steps=1)


def load(path, version, kind, net):
    """What a fresh `Net(**net)` and its AdamW hold after accelerate's two loaders."""
    accelerator, model, optimizer = prepare(version, kind, Net(**net), adamw)
    create_slots(version, kind, model, optimizer)
    plugin = accelerator.state.fsdp_plugin
    load_fsdp_model(plugin, accelerator, model, path)
    load_fsdp_optimizer(plugin, accelerator, optimizer, model, path)
    return {
        "weights": live_weights(model),
        "slots": live_slots(model, optimizer.optimizer),
        "steps": {float(state["step"]) for state in optimizer.state.values()},
    }


def _prepare_run(version, kind, lr):
    def two_groups(model):
        decayed, others = [], []
        for name, parameter in model.named_parameters():
            (others if name.endswith("bias") else decayed).append(parameter)
        groups = [
            {"params": decayed, "weight_decay": 10 * lr},
            {"params": others, "weight_decay": 0.0, "lr": 3 * lr, "betas": (0.8, 1 - lr)},
        ]
        return torch.optim.AdamW(groups, lr=lr)

    options = {"use_orig_params": True} if version == 1 else {}
    accelerator, model, optimizer = prepare(version, kind, Net(), two_groups, **options)
    # By default the scheduler takes a step for each rank.
    accelerator.step_scheduler_with_optimizer = False
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5))
    return accelerator, model, optimizer, scheduler


def _take_steps(model, optimizer, scheduler, first):
    """Each step's global batch depends on its number, and not on how many ranks share it."""
    rates = []
    for step in range(first, first + STEPS):
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(model.vocab, (GLOBAL_BATCH, 8), generator=generator)
        targets = torch.randn(GLOBAL_BATCH, 8, 2, generator=generator)
        mine = slice(dist.get_rank(), None, dist.get_world_size())
        (model(tokens[mine]) - targets[mine]).square().mean().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        rates.append(scheduler.get_last_lr())
    slots = live_slots(model, optimizer.optimizer)
    return {"weights": live_weights(model), "slots": slots, "rates": rates}


def save_and_carry_on(path, version, kind):
    accelerator, *training = _prepare_run(version, kind, lr=0.01)
    _take_steps(*training, first=0)
    accelerator.save_state(path)
    return _take_steps(*training, first=STEPS)


def resume(path, version, kind):
    # Other settings than the saved run's, so that the groups have to come from the checkpoint.
    accelerator, model, optimizer, scheduler = _prepare_run(version, kind, lr=0.05)
    create_slots(version, kind, model, optimizer)
    accelerator.load_state(path)
    return _take_steps(model, optimizer, scheduler, first=STEPS)
