"""Patches that let FSDP and accelerate run without a GPU. They last as long as the process."""

import contextlib
import os

import torch


def allow_fsdp1_on_cpu():
    """Turns off `offload_to_cpu`, the one part of FSDP1 that breaks with a CPU `device_id`.

    It counts on a move to the CPU being a copy: gathered weights get freed, and with
    `use_orig_params` every optimizer slot silently ends up holding the last slot's values.
    """
    from torch.distributed.fsdp import _flat_param, _optim_utils

    _flat_param.FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()
    unflatten = _optim_utils._unflatten_orig_param_states
    # Its last parameter is cpu_offload.
    _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)


def allow_fsdp2_on_cpu():
    """Adds the stream methods that FSDP2 calls and that the CPU stream of torch 2.6 lacks."""
    if not hasattr(torch.cpu.Stream, "record_event"):
        torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()
        torch.cpu.Stream.wait_event = lambda self, event: None


def allow_accelerate_fsdp_on_cpu():
    """Flips accelerate's state to FSDP, which it enables only for GPU-like process groups."""
    from accelerate.state import AcceleratorState
    from accelerate.utils import DistributedType

    os.environ["ACCELERATE_USE_CPU"] = "true"
    build = AcceleratorState.__init__

    def build_as_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        build(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        # The state is rebuilt at every use, and only the first use passes the plugin.
        fsdp_plugin = fsdp_plugin or self.__dict__.get("fsdp_plugin")
        if fsdp_plugin is not None:
            self.distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            # "cpu:0" would not equal FSDP1's compute device.
            self.device = torch.device("cpu")

    AcceleratorState.__init__ = build_as_fsdp
    allow_fsdp1_on_cpu()
