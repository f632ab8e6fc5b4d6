"""The guides for transformers' Trainer, from real runs under FSDP2."""

from functools import partial

import peft
import torch
from transformers import Trainer, TrainingArguments

from architectures.tiny_models import tiny_model
from checks import assert_same_tensors, read_tensors
from convert.accelerate_jobs import results_of
from convert.folders import load_model
from guides import follow_guide
from recipes.answers import live_weights
from recipes.cpu_shims import allow_accelerate_fsdp_on_cpu

LORA = peft.LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj"], init_lora_weights=False)


def train(output_dir, lora):
    allow_accelerate_fsdp_on_cpu()
    model = load_model("base-model")
    if lora:
        model = peft.get_peft_model(model, lora)
        lora.save_pretrained("lora-config")
    arguments = TrainingArguments(
        output_dir,
        use_cpu=True,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        max_steps=1,
        save_steps=1,
        learning_rate=0.01,
        report_to=[],
        disable_tqdm=True,
        optim="adamw_torch",
    )
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2, 50, (16, 12))]
    trainer = Trainer(model, arguments, train_dataset=dataset)
    trainer.train()
    return live_weights(trainer.model)


def test_a_run_and_a_lora_run_become_folders_that_load(executable, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "base-model")
    jobs = {"run": partial(train, "run", None), "lora": partial(train, "lora-run", LORA)}
    live = results_of(jobs, 2, tmp_path)

    follow_guide("The Trainer", executable, tmp_path)
    expected = {name: tensor.bfloat16() for name, tensor in live["run"].items()}
    assert_same_tensors(load_model(tmp_path / "model").state_dict(), expected)
    assert read_tensors(tmp_path / "model").keys() == read_tensors(tmp_path / "base-model").keys()

    follow_guide("LoRA", executable, tmp_path)
    adapted = peft.PeftModel.from_pretrained(
        load_model(tmp_path / "base-model"), tmp_path / "adapter"
    )
    assert_same_tensors(adapted.state_dict(), live["lora"])
