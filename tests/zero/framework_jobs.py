"""One training run, which any number of ranks can take up under ZeRO or FSDP2.

It has two groups, a tied head, a frozen layer, buffers and a scheduler. Each job trains on the same
global batches, and leaves its losses and its first weights in `folder`.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from recipes.answers import live_slots, live_weights
from recipes.models import Net
from recipes.zero import answers
from recipes.zero.adams import GroupStepAdam
from recipes.zero.engine import ds_config, parameter_groups
from recipes.zero.models import next_token_loss
from recipes.zero.runs import NO_DECAY, Run
from recipes.zero.shims import deepspeed
from reshard.dcp import Reader

GLOBAL_BATCH = (12, 9)
RUN = Run(stage=0, dp=1, frozen=r"layers\.0\.down", groups=NO_DECAY)
ADAMS = {
    "torch": torch.optim.AdamW,
    "deepspeed": deepspeed.ops.adam.FusedAdam,
    "apex": GroupStepAdam,
}


def _model(is_resuming):
    torch.manual_seed(2 if is_resuming else 1)
    model = Net(tied=True, buffers=True)
    torch.nn.init.normal_(model.embed.weight, std=0.3)
    return model


def _optimizer_and_scheduler(model, adam):
    optimizer = ADAMS[adam](parameter_groups(model, RUN))
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.7)


def _train(model, gain, update, steps):
    losses = []
    for step in steps:
        tokens = torch.randint(37, GLOBAL_BATCH, generator=torch.Generator().manual_seed(step))
        tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()]
        loss = next_token_loss(model(tokens) * (1 + gain), tokens)
        update(loss)
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total / dist.get_world_size())
    return torch.tensor(losses)


def _report(folder, **parts):
    if dist.get_rank() == 0:
        folder.mkdir(exist_ok=True)
        for part, tensors in parts.items():
            save_file(tensors, folder / f"{part}.safetensors")


def zero(folder, steps, stage, dtype="fp32", load=None, adam="torch"):
    run = RUN.changed(
        stage=stage, dp=dist.get_world_size(), dtype=dtype, counts_in_group=adam == "apex"
    )
    model = _model(load)
    optimizer, scheduler = _optimizer_and_scheduler(model, adam)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=ds_config(run)
    )
    if load:
        engine.load_checkpoint(str(load))
        assert engine.global_steps == steps[0]
        _report(folder, **answers.live_state(engine, run))

    def update(loss):
        engine.backward(loss)
        engine.step()

    _report(folder, losses={"losses": _train(engine, model.gain, update, steps)})
    engine.save_checkpoint(str(folder / "saved"))


def _load(state, path, way):
    if way == "reader":
        dcp.load(state, storage_reader=Reader(path))
    elif way == "dcp":
        dcp.load(state, checkpoint_id=path)
    else:
        # As accelerate lays it out.
        for key, name in {"model": "pytorch_model_fsdp_0", "optimizer": "optimizer_0"}.items():
            dcp.load({key: state[key]}, checkpoint_id=path / name)
        state["lr_scheduler"] = torch.load(path / "scheduler.bin")


def fsdp(folder, steps, load=None, way="dcp"):
    model = _model(load)
    for module in (*model.layers, model):
        fully_shard(module)
    optimizer, scheduler = _optimizer_and_scheduler(model, "torch")

    def state_dict():
        weights, slots = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": slots, "lr_scheduler": scheduler.state_dict()}

    if load:
        _load(state := state_dict(), load, way)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        scheduler.load_state_dict(state["lr_scheduler"])
        _report(folder, model=live_weights(model), optimizer=live_slots(model, optimizer))

    def update(loss):
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    _report(folder, losses={"losses": _train(model, model.gain, update, steps)})
    dcp.save(state_dict(), checkpoint_id=folder / "saved")


def zero_to_fp32(folder, checkpoints):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as convert

    for name, path in checkpoints.items():
        _report(folder, **{name: {key: t.clone() for key, t in convert(str(path)).items()}})
