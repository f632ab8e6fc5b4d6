"""Checkpoints written by accelerate and by the transformers Trainer, with FSDP1 and FSDP2."""

import json
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from torch.distributed.fsdp import StateDictType

from recipes.answers import flat_parameters, live_slots, live_weights, without_wrappers
from recipes.case import Case, Saved, main
from recipes.cpu_shims import allow_accelerate_fsdp_on_cpu
from recipes.models import Net, Tiny, adapted_net, tiny_llama
from recipes.training import adamw, train

TRAINER_STEPS = 3
TRAINER_CHECKPOINT = f"input/checkpoint-{TRAINER_STEPS}"


def fsdp_accelerator(version, kind, **plugin_options):
    """`kind` is SHARDED, FULL or LOCAL."""
    allow_accelerate_fsdp_on_cpu()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version, state_dict_type=f"{kind}_STATE_DICT", **plugin_options
    )
    return Accelerator(cpu=True, fsdp_plugin=plugin)


def write_flat_shapes(model, file):
    """Writes what LOCAL files lack: for each flat buffer, its parameters in order."""
    buffers = {
        f"{prefix}_flat_param": [
            [prefix + without_wrappers(name), list(shape)]
            for name, shape in zip(flat._fqns, flat._shapes, strict=True)
        ]
        for prefix, _, flat in flat_parameters(model)
    }
    file.write_text(json.dumps(buffers))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def by_accelerate(
    version,
    kind,
    new_model=Tiny,
    new_optimizer=adamw,
    dtype=torch.float32,
    model_only=False,
    compiled=False,
    path="input",
    **plugin_options,
):
    accelerator = fsdp_accelerator(version, kind, **plugin_options)
    model = new_model().to(dtype)
    if version == 1:
        # FSDP1 replaces the parameters, so the optimizer must be built afterwards.
        model = accelerator.prepare(model)
        optimizer = accelerator.prepare(new_optimizer(model))
    else:
        model, optimizer = accelerator.prepare(model, new_optimizer(model))
    train(model, optimizer, model.random_batch)
    if model_only:
        to_save = torch.compile(model, backend="eager") if compiled else model
        save_fsdp_model(accelerator.state.fsdp_plugin, accelerator, to_save, "input")
    else:
        accelerator.save_state("input")
    args = None
    if kind == "LOCAL" and dist.get_rank() == 0:
        write_flat_shapes(model, Path("params.json"))
        args = ["--shapes", "params.json"]
    slots = None if model_only else live_slots(model, optimizer.optimizer)
    return Saved(live_weights(model), slots, path=path, args=args, packages=("accelerate",))


def run_trainer(model, version, kind):
    """Trains and saves `model`, and returns its weights and optimizer slots."""
    # This import takes seconds on every rank, and most cases do without it.
    from transformers import Trainer, TrainingArguments

    allow_accelerate_fsdp_on_cpu()
    texts = [torch.randperm(model.config.vocab_size)[:24] for _ in range(64)]
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in texts]
    fsdp_config = {
        "version": version,
        "state_dict_type": f"{kind}_STATE_DICT",
        "sync_module_states": False,
    }
    arguments = TrainingArguments(
        "input",
        use_cpu=True,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config=fsdp_config,
        max_steps=TRAINER_STEPS,
        save_steps=TRAINER_STEPS,
        learning_rate=0.01,
        weight_decay=0.1,
        per_device_train_batch_size=2,
        report_to=[],
        disable_tqdm=True,
        optim="adamw_torch",
    )
    trainer = Trainer(model, arguments, train_dataset=dataset)
    trainer.train()
    return live_weights(trainer.model), live_slots(trainer.model, trainer.optimizer.optimizer)


def llama_by_trainer(version, kind):
    model = tiny_llama(tied=True, max_position_embeddings=32)
    weights, slots = run_trainer(model, version, kind)
    if kind == "SHARDED" and dist.get_rank() == 0:
        # The Trainer writes no config.json for sharded saves.
        model.config.architectures = ["LlamaForCausalLM"]
        model.config.save_pretrained(TRAINER_CHECKPOINT)
    return Saved(weights, slots, path=TRAINER_CHECKPOINT, packages=("accelerate", "transformers"))


def lora_by_trainer():
    # Imported here so that the other cases can be made without it.
    import peft

    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(tiny_llama(tied=False, max_position_embeddings=32), lora)
    weights, slots = run_trainer(model, version=2, kind="SHARDED")
    # peft saves only the adapter, and drops the adapter's name from its keys.
    adapter = {
        name.replace(".default.", "."): tensor
        for name, tensor in weights.items()
        if ".lora_" in name
    }
    packages = ("accelerate", "transformers", "peft")
    return Saved(adapter, slots, path=TRAINER_CHECKPOINT, packages=packages)


def adapter_in_both_forms():
    accelerator = fsdp_accelerator(2, "FULL")
    model = adapted_net()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=0.01)
    model, optimizer = accelerator.prepare(model, optimizer)
    train(model, optimizer, model.random_batch)
    plugin = accelerator.state.fsdp_plugin

    def save(folder):
        save_fsdp_model(plugin, accelerator, model, folder, adapter_only=True)
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)

    save("input")
    plugin.state_dict_type = StateDictType.SHARDED_STATE_DICT
    plugin.state_dict_config = plugin.optim_state_dict_config = None
    save("sharded")
    # torch leaves out a frozen weight only under its first name, so the tied head stays.
    weights = {
        name: tensor
        for name, tensor in live_weights(model).items()
        if ".default." in name or name.endswith("head.weight")
    }
    return Saved(weights, live_slots(model, optimizer.optimizer), packages=("accelerate", "peft"))


def float8_by_torchao():
    # Only this case needs it: pip install --no-deps torchao
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    accelerator = fsdp_accelerator(2, "SHARDED")
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = convert_to_float8_training(Tiny(), config=config)
    model, optimizer = accelerator.prepare(model, adamw(model))
    train(model, optimizer, partial(torch.randn, 16, 16))
    accelerator.save_state("input")
    slots = live_slots(model, optimizer.optimizer)
    # An addition gives a plain tensor, where a copy would keep torchao's class.
    weights = {name: (one + 0).full_tensor() for name, one in model.named_parameters()}
    return Saved(weights, slots, packages=("accelerate", "torchao"))


by_block = partial(
    by_accelerate,
    new_model=partial(Net, buffers=True),
    auto_wrap_policy="TRANSFORMER_BASED_WRAP",
    transformer_cls_names_to_wrap=["Block"],
)

NEEDS_SHAPES = (
    "The model files hold only flat buffers. Parameter names, shapes and order, per flat buffer, "
    "are in params.json beside input/; the alignment of use_orig_params follows from the buffer's "
    "length."
)

CASES = {
    "tiny-fsdp1-sharded": Case(
        "Two 16x16 Linear layers, FSDP1, 2 ranks, save_fsdp_model as SHARDED: accelerate's own "
        "merge test.",
        partial(
            by_accelerate,
            version=1,
            kind="SHARDED",
            new_optimizer=sgd,
            model_only=True,
            path="input/pytorch_model_fsdp_0",
        ),
        world=2,
    ),
    "tiny-fsdp1-sharded-state": Case(
        "Two 16x16 Linear layers and AdamW, FSDP1, 2 ranks, save_state as SHARDED.",
        partial(by_accelerate, version=1, kind="SHARDED"),
        world=2,
    ),
    "tiny-fsdp1-full": Case(
        "Two 16x16 Linear layers and AdamW, FSDP1, 2 ranks, save_state as FULL.",
        partial(by_accelerate, version=1, kind="FULL"),
        world=2,
    ),
    "tiny-fsdp1-local": Case(
        "Two 16x16 Linear layers, FSDP1, 2 ranks, save_fsdp_model as LOCAL: one flat buffer.",
        partial(by_accelerate, version=1, kind="LOCAL", model_only=True),
        world=2,
        needs=NEEDS_SHAPES,
    ),
    "tiny-fsdp2-sharded": Case(
        "Two 16x16 Linear layers and AdamW, FSDP2, 2 ranks, save_state as SHARDED.",
        partial(by_accelerate, version=2, kind="SHARDED"),
        world=2,
    ),
    "tiny-fsdp2-full": Case(
        "Two 16x16 Linear layers and AdamW, FSDP2, 2 ranks, save_state as FULL.",
        partial(by_accelerate, version=2, kind="FULL"),
        world=2,
    ),
    "fsdp1-local-nested-w3": Case(
        "FSDP1 LOCAL, 3 ranks, one flat buffer per block, use_orig_params (alignment gaps), plain "
        "buffers.",
        partial(by_block, version=1, kind="LOCAL", model_only=True, use_orig_params=True),
        world=3,
        needs=NEEDS_SHAPES,
    ),
    "fsdp1-local-state-w3": Case(
        "FSDP1 LOCAL through save_state, 3 ranks, one flat buffer per block, no alignment gaps, "
        "AdamW.",
        partial(by_block, version=1, kind="LOCAL", new_model=Net),
        world=3,
        needs=NEEDS_SHAPES,
    ),
    "fsdp1-uneven-w3": Case(
        "FSDP1 SHARDED, 3 ranks, uneven and empty shards, activation checkpointing, AdamW.",
        partial(
            by_block, version=1, kind="SHARDED", use_orig_params=True, activation_checkpointing=True
        ),
        world=3,
    ),
    "fsdp2-uneven-bf16-w3": Case(
        "FSDP2 SHARDED, 3 ranks, bfloat16 weights and AdamW state, uneven and empty shards.",
        partial(by_block, version=2, kind="SHARDED", dtype=torch.bfloat16),
        world=3,
    ),
    "fsdp1-compiled-prefix": Case(
        "FSDP1 SHARDED of a torch.compile wrapper: every key starts with model._orig_mod.",
        partial(
            by_block,
            version=1,
            kind="SHARDED",
            new_model=partial(Net, depth=1),
            model_only=True,
            compiled=True,
            use_orig_params=True,
        ),
        world=2,
        needs="The expected names have the _orig_mod. wrapper removed.",
    ),
    "trainer-llama-tied-fsdp2": Case(
        "Trainer checkpoint folder, Llama with tied embeddings, FSDP2 SHARDED, 2 ranks; "
        "config.json saved beside it.",
        partial(llama_by_trainer, version=2, kind="SHARDED"),
        world=2,
    ),
    "trainer-llama-fsdp1-full": Case(
        "Trainer checkpoint folder, Llama with tied embeddings, FSDP1 FULL: the weights are there "
        "in two formats.",
        partial(llama_by_trainer, version=1, kind="FULL"),
        world=2,
    ),
    "trainer-lora-fsdp2": Case(
        "Trainer with a peft LoRA (r=2), FSDP2 SHARDED, 3 ranks: adapter weights only, some "
        "shards empty; the optimizer's names keep the .default. that the weights' names lose.",
        lora_by_trainer,
        world=3,
    ),
    "adapter-fsdp2-full": Case(
        "A DoRA adapter with modules_to_save, FSDP2, 2 ranks, saved with adapter_only as FULL, "
        "which has the live names. sharded/ has the same state as SHARDED, with peft's names.",
        adapter_in_both_forms,
        world=2,
    ),
    "fsdp2-torchao-float8": Case(
        "FSDP2 SHARDED, 2 ranks, trained in float8 by torchao with its float8 all-gather: each "
        "matrix is saved inside a WeightWithDynamicFloat8CastTensor.",
        float8_by_torchao,
        world=2,
    ),
}

if __name__ == "__main__":
    main(CASES, __doc__)
