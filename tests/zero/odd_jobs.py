"""Runs whose optimizers are laid out in less usual ways. Each job records its next losses."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from recipes.zero import models
from recipes.zero.engine import BATCH, ds_config, parameter_groups
from recipes.zero.shims import deepspeed


def with_unused(run):
    model = models.Net(run)
    model.blocks[0].unused = nn.Parameter(torch.rand(1))
    return model


def pipeline_of(run, *middle):
    ends = [
        deepspeed.pipe.LayerSpec(nn.Embedding, 23, 13),
        deepspeed.pipe.LayerSpec(nn.Linear, 13, 23),
    ]
    return deepspeed.pipe.PipelineModule(
        [ends[0], *middle, ends[1]],
        num_stages=run.pp,
        loss_fn=models.next_token_loss,
        partition_method="uniform",
    )


def with_two_ties(run):
    spec, both = deepspeed.pipe.TiedLayerSpec, ["weight", "bias"]
    return pipeline_of(
        run, *(spec(key, nn.Linear, 13, 13, tied_weight_attr=both) for key in "abba")
    )


def with_untied_bias(run):
    return pipeline_of(run, *(deepspeed.pipe.TiedLayerSpec("a", nn.Linear, 13, 13) for _ in "aa"))


def with_bare_first_stage(run):
    return pipeline_of(run, torch.tanh, deepspeed.pipe.LayerSpec(nn.Linear, 13, 13))


def grouped_by(is_first):
    def groups(model, run):
        parameter_groups(model, run)
        named = list(model.named_parameters())
        return [
            {"params": [p for name, p in named if is_first(name) == wanted], "lr": rate}
            for wanted, rate in ((True, 0.01), (False, 0.005))
        ]

    return groups


@dataclass(frozen=True)
class Setup:
    model: object = models.Net
    groups: object = parameter_groups
    optimizer: object = torch.optim.AdamW


SETUPS = {
    "plain": Setup(),
    "nadam": Setup(optimizer=torch.optim.NAdam),
    "muon": Setup(groups=lambda model, _: list(model.parameters())),
    "unused": Setup(with_unused),
    "two ties": Setup(with_two_ties),
    "untied bias": Setup(with_untied_bias),
    "biases first": Setup(with_bare_first_stage, grouped_by(lambda name: "bias" in name)),
    "embedding first": Setup(groups=grouped_by(lambda name: "embed" in name)),
    "embedding left out": Setup(groups=lambda *a: grouped_by(lambda n: "embed" not in n)(*a)[:1]),
}


def tokens_at(step):
    """The same on every rank, so that their number changes no loss."""
    return torch.randint(23, BATCH, generator=torch.Generator().manual_seed(step))


def record(step_once, out):
    losses = torch.tensor([step_once() for _ in range(3)])
    if dist.get_rank() == 0:
        torch.save(losses, out)


def zero(setup, run, out, save=None, load=None):
    setup = SETUPS[setup]
    torch.manual_seed(2 if load and run.saves_frozen else 1)
    model = setup.model(run)
    groups = setup.groups(model, run)
    config = ds_config(run) | {"zero_allow_untested_optimizer": True}
    given = (
        {"model_parameters": groups}
        if "optimizer" in config
        else {"optimizer": setup.optimizer(groups)}
    )
    engine = deepspeed.initialize(model=model, config=config, **given)[0]

    def step_once():
        tokens = tokens_at(engine.global_steps)
        if run.model == "pipeline":
            return float(engine.train_batch(iter([(tokens, tokens)])))
        engine.backward(loss := engine(tokens))
        engine.step()
        return float(loss)

    if load:
        assert engine.load_checkpoint(str(load), load_module_strict=run.saves_frozen)[0]
    else:
        record(step_once, out)
        engine.save_checkpoint(str(save), exclude_frozen_parameters=not run.saves_frozen)
    record(step_once, out)


def plain_torch(setup, run, out, save):
    setup, steps = SETUPS[setup], iter(range(99))
    torch.manual_seed(1)
    model = setup.model(run)
    optimizer = setup.optimizer(setup.groups(model, run))

    def step_once():
        (loss := model(tokens_at(next(steps)))).backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss)

    record(step_once, out)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=save)
    record(step_once, out)
