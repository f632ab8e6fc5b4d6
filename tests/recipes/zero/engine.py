"""Builds and steps the DeepSpeed engine of a `Run`."""

import re

import torch
import torch.distributed as dist

from recipes.zero import models
from recipes.zero.adams import GroupStepAdam
from recipes.zero.places import make_distinct, places_in
from recipes.zero.shims import allow_trainer_on_cpu, deepspeed

BATCH = (8, 12)
# The default buckets take gigabytes.
_BUCKETS = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}


def ds_config(run):
    config = {
        "train_micro_batch_size_per_gpu": BATCH[0],
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": run.stage, **_BUCKETS, **run.zero},
        "bf16": {"enabled": run.dtype == "bf16"},
        "fp16": {"enabled": run.dtype == "fp16", "initial_scale_power": 6},
    }
    if run.model == "pipeline":
        config["pipeline"] = {"pipe_partitioned": False, "grad_partitioned": False}
    if run.model == "autotp":
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
    if run.counts_in_group:
        config["zero_allow_untested_optimizer"] = True
    if run.sequence_ranks > 1:
        config["sequence_parallel_size"] = run.sequence_ranks
    config |= run.config
    if run.model == "autotp":
        config["tensor_parallel"] = config.get("tensor_parallel", {}) | {"autotp_size": run.tp}
    return config


def parameter_groups(model, run):
    """Also freezes what the run leaves untrained. No two groups have the same settings."""
    groups = [
        {"params": [], "lr": 0.01 / (1 + number), "weight_decay": 0.0 if number else 0.1}
        for number in range(1 + len(run.groups))
    ]
    for name, parameter in model.named_parameters():
        if re.search(run.frozen, name):
            parameter.requires_grad_(False)
        elif parameter.requires_grad:
            matches = (n for n, pattern in enumerate(run.groups, 1) if re.search(pattern, name))
            groups[next(matches, 0)]["params"].append(parameter)
    if not run.experts:
        return groups
    named = [group | {"name": f"dense{number}"} for number, group in enumerate(groups)]
    return deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer(named)


def build_engine(run, seed=1, model=None):
    torch.manual_seed(seed)
    options = {"config": ds_config(run)}
    if run.model == "mpu":
        options["mpu"] = models.Grid(run.tp)
        model = models.ParallelNet(run, options["mpu"])
    elif run.model == "pipeline":
        model = models.pipeline(run, models.Grid(run.tp))
    elif model is None:
        model = models.causal_lm(run) if run.hf else models.Net(run)
    if run.sequence_ranks > 1:
        from deepspeed.runtime.sequence_parallel import parallel_state_sp

        parallel_state_sp.initialize_sequence_parallel(run.sequence_ranks)
        options["mpu"] = parallel_state_sp
    wholes = make_distinct(model) if run.has_fused_weights else {}

    if run.model == "autotp":
        # A generator, since the engine swaps the layers before it reads this.
        options["model_parameters"] = model.parameters()
    elif "optimizer" in run.config:
        options["model_parameters"] = parameter_groups(model, run)
    else:
        adam = GroupStepAdam if run.counts_in_group else torch.optim.AdamW
        options["optimizer"] = adam(parameter_groups(model, run))
    engine = deepspeed.initialize(model=model, **options)[0]
    engine.places = places_in(wholes, engine.module)
    return engine


def train_step(engine, run):
    data_rank = dist.get_rank() // run.tp % run.dp
    generator = torch.Generator().manual_seed(engine.global_steps * run.dp + data_rank)
    vocab = run.hf["vocab_size"] if run.hf else run.sizes[0]
    tokens = torch.randint(vocab, BATCH, generator=generator)
    if run.model == "pipeline":
        return engine.train_batch(iter([(tokens, tokens)]))
    if run.has_fused_weights:
        # AutoTP cuts some models that it cannot run, and its copies drift apart in others.
        loss = sum(parameter.sin().sum() for parameter in engine.parameters())
    else:
        loss = engine(input_ids=tokens, labels=tokens).loss if run.hf else engine(tokens)
    engine.backward(loss)
    engine.step()
    return loss.detach()


def build_trainer(run, out, steps, seed=1):
    """transformers' Trainer, which saves after its last step."""
    from transformers import Trainer, TrainingArguments

    allow_trainer_on_cpu()
    automatic = [
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ]
    arguments = TrainingArguments(
        str(out),
        deepspeed=ds_config(run) | dict.fromkeys(automatic, "auto"),
        bf16=run.dtype == "bf16",
        max_steps=steps,
        save_steps=steps,
        per_device_train_batch_size=BATCH[0],
        optim="adamw_torch",
        learning_rate=0.01,
        weight_decay=0.1,
        ddp_backend="gloo",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    torch.manual_seed(seed)
    rows = torch.randint(run.hf["vocab_size"], (256, BATCH[1]))
    examples = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(models.causal_lm(run), arguments, train_dataset=examples)
