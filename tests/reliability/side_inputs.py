"""Small checkpoints in the folder "in", each with a side file that decides what a job computes."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from checks import REPOSITORY

BASE = REPOSITORY / "examples" / "llama-base"
FP8 = {"quant_method": "fp8", "weight_block_size": [3, 3]}


class Job(NamedTuple):
    #: The options of a `convert` that reads the side file.
    options: tuple
    side_file: Path

    def run(self, reshard, out="out"):
        return reshard.run("convert", "in", out, *self.options, "--no-sync")

    def with_text(self, more):
        with self.side_file.open("a") as file:
            file.write(more)
        return self

    def with_settings(self, **settings):
        merged = json.loads(self.side_file.read_text()) | settings
        self.side_file.write_text(json.dumps(merged))
        return self


def adapter():
    shutil.copytree(REPOSITORY / "examples" / "llama-lora", "in")
    return Job(("--merge-adapter", "--like", BASE), Path("in/adapter_config.json"))


def quantized(weights=1, settings=FP8):
    """Only the config can tell the size of these blocks."""
    tensors = {}
    for number in range(weights):
        tensors[f"{number}.weight"] = torch.arange(25.0).view(5, 5).to(torch.float8_e4m3fn)
        tensors[f"{number}.weight_scale_inv"] = torch.arange(4.0).view(2, 2)
    Path("in").mkdir()
    save_file(tensors, "in/model.safetensors")
    Path("in/config.json").write_text(json.dumps({"quantization_config": settings}, indent=2))
    return Job(("--dtype", "bf16"), Path("in/config.json"))


def bridge(cases):
    cases.copy("megatron/dist021_tp2_without_args", "in")
    return Job(("--to", "megatron-bridge"), Path("in/iter_0000002/run_config.yaml"))
