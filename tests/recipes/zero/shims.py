"""Imports DeepSpeed so that it runs without a GPU. Saving and loading stay as is."""

import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")

import deepspeed
from deepspeed.accelerator import get_accelerator

_start_gather = deepspeed.comm.all_gather_into_tensor


def _gather_and_wait(*args, **options):
    """Stage 3 waits only for the last of several gathers, but gloo may finish them in any order."""
    if work := _start_gather(*args, **options):
        work.wait()
    return work


def allow_trainer_on_cpu():
    """With DeepSpeed on, the Trainer and accelerate both take a GPU for granted."""
    from accelerate import DistributedType, PartialState
    from transformers import training_args

    training_args.is_torch_bf16_gpu_available = lambda: True
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


deepspeed.comm.all_gather_into_tensor = _gather_and_wait
# The all-reduce through shared memory would be compiled on first use.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
type(get_accelerator()).is_fp16_supported = lambda self: True
deepspeed.utils.logger.setLevel("ERROR")
