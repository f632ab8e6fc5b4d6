"""Training jobs with transformers' models. Each function runs on every rank."""

import torch
import torch.distributed as dist
from accelerate.utils import save_fsdp_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from recipes.answers import live_weights
from recipes.cpu_shims import allow_accelerate_fsdp_on_cpu
from recipes.make_accelerate import fsdp_accelerator, sgd
from recipes.models import tiny_llama

PROMPT = "A checkpoint is only as good as"
GLOBAL_BATCH = 6


def finetune(base, path):
    """Takes one step under FSDP2, saves the shards, and returns the logits for PROMPT."""
    accelerator = fsdp_accelerator(2, "SHARDED", auto_wrap_policy="TRANSFORMER_BASED_WRAP")
    model = AutoModelForCausalLM.from_pretrained(base)
    model, optimizer = accelerator.prepare(model, sgd(model))
    tokens = AutoTokenizer.from_pretrained(base)(PROMPT, return_tensors="pt").input_ids
    (model(tokens, labels=tokens).loss / 100).backward()
    optimizer.step()
    save_fsdp_model(accelerator.state.fsdp_plugin, accelerator, model, path)
    with torch.no_grad():
        return model(tokens).logits


def train_llama(output_dir, kind, resume_from=None):
    """Six steps of the Trainer, which saves after three. Returns the last weights."""
    allow_accelerate_fsdp_on_cpu()
    generator = torch.Generator().manual_seed(0)
    texts = torch.randint(50, (60, 12), generator=generator)
    arguments = TrainingArguments(
        output_dir,
        use_cpu=True,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": f"{kind}_STATE_DICT"},
        max_steps=6,
        save_steps=3,
        save_strategy="no" if resume_from else "steps",
        learning_rate=0.01,
        weight_decay=0.1,
        per_device_train_batch_size=GLOBAL_BATCH // dist.get_world_size(),
        report_to=[],
        disable_tqdm=True,
        optim="adamw_torch",
    )
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in texts]
    trainer = Trainer(tiny_llama(tied=True), arguments, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=resume_from)
    return live_weights(trainer.model)
