"""An FSDP2 job that saves and loads with the calls of verl 0.9's FSDPCheckpointManager."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

from recipes.answers import live_weights

GLOBAL_BATCH = 12


class Job:
    def __init__(self, base, fsdp_size=None, lora=None):
        world = dist.get_world_size()
        if fsdp_size and fsdp_size < world:
            mesh = init_device_mesh(
                "cpu", (world // fsdp_size, fsdp_size), mesh_dim_names=["ddp", "fsdp"]
            )
        else:
            mesh = init_device_mesh("cpu", (world,), mesh_dim_names=["fsdp"])
        torch.manual_seed(0)
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
        layers = self.model.model.layers
        if lora:
            from peft import get_peft_model

            self.model = get_peft_model(self.model, lora)
        for module in *layers, self.model:
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, eps=1e-4)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.8**step)

    def train(self, steps):
        for _ in range(steps):
            generator = torch.Generator().manual_seed(self.scheduler.last_epoch)
            batch = torch.randint(2, 50, (GLOBAL_BATCH, 16), generator=generator)
            tokens = batch.chunk(dist.get_world_size())[dist.get_rank()]
            self.model(tokens, labels=tokens).loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return live_weights(self.model)

    def path(self, folder, stem):
        return Path(folder, f"{stem}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")

    def save(self, folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save(self.model.state_dict(), self.path(folder, "model"))
        torch.save(self.optimizer.state_dict(), self.path(folder, "optim"))
        extra = {"lr_scheduler": self.scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()}}
        torch.save(extra, self.path(folder, "extra_state"))
        if dist.get_rank() == 0:
            self.model.config.save_pretrained(Path(folder, "huggingface"))
            job = {"FSDP_version": 2, "world_size": dist.get_world_size()}
            Path(folder, "fsdp_config.json").write_text(json.dumps(job))
        dist.barrier()

    def load(self, folder, with_optimizer=True):
        self.model.load_state_dict(torch.load(self.path(folder, "model"), weights_only=False))
        if with_optimizer:
            self.optimizer.load_state_dict(
                torch.load(self.path(folder, "optim"), weights_only=False)
            )
        extra = torch.load(self.path(folder, "extra_state"), weights_only=False)
        if extra["lr_scheduler"] is not None:
            self.scheduler.load_state_dict(extra["lr_scheduler"])


def first_run(folder, **setup):
    """Saves after two steps. Returns the weights then, and after two more."""
    job = Job(**setup)
    saved = job.train(2)
    job.save(folder)
    return saved, job.train(2)


def resumed_run(folder, with_optimizer=True, **setup):
    """Returns the weights as loaded, and after two steps. It then saves again, as verl would."""
    job = Job(**setup)
    job.load(folder, with_optimizer)
    weights = live_weights(job.model), job.train(2)
    job.save(f"{folder}-again")
    return weights
