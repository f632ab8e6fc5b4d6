"""Makes a CPU job save what other jobs save: those on GPUs, and those of Megatron-Bridge.

Each changes only what Transformer Engine or Bridge would. Megatron's own code lays out the files.
"""

from recipes.megatron import harness

# isort: split
import re
from argparse import Namespace
from dataclasses import dataclass
from unittest import mock

import torch
from megatron.core.distributed import distributed_data_parallel, param_and_grad_buffer
from megatron.core.optimizer import distrib_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.training import checkpointing


class Imitation:
    def before_building(self):
        pass

    def before_saving(self, names, optimizer):
        """`names` has this rank's parameters, with their names in the whole model."""


def _edit_saved_state(edit):
    generate = checkpointing.generate_state_dict
    checkpointing.generate_state_dict = lambda *args, **kwargs: edit(generate(*args, **kwargs))


def _record_args(**values):
    _edit_saved_state(lambda state: state | {"args": Namespace(**vars(state["args"]) | values)})


def _masters_by_parameter(optimizer):
    for link in optimizer.chained_optimizers:
        for parameter, (group, position) in link.model_param_group_index_map.items():
            yield parameter, link.optimizer.param_groups[group]["params"][position]


class Remainders(Imitation):
    """Transformer Engine's FusedAdam keeps only the low 16 bits of each master weight.

    The job must have one data-parallel rank, so that each master weight is whole.
    """

    def before_saving(self, names, optimizer):
        for parameter, master in _masters_by_parameter(optimizer):
            bits = master.data.view(torch.int32)
            # Some lie halfway between two bfloat16 values, where it rounds otherwise than torch.
            bits[::7] = bits[::7] & ~0xFFFF | 0x8000
            high = ((bits + 0x8000) >> 16).to(torch.int16)
            parameter.data.copy_(high.view(torch.bfloat16).view(parameter.shape))
        states_of = DistributedOptimizer._get_main_param_and_optimizer_states

        def with_remainders(link, parameter):
            states = states_of(link, parameter)
            return states | {"param": states["param"].data.view(torch.int32).to(torch.int16)}

        DistributedOptimizer._get_main_param_and_optimizer_states = with_remainders
        _record_args(use_precision_aware_optimizer=True)


class Fp8Parameters(Imitation):
    """With --fp8-param-gather the matrices have a buffer of their own, and only 8 bits.

    The first layer stays in bfloat16, as --first-last-layers-bf16 has it.
    """

    def before_building(self):
        make_chunk = harness._chunk

        def chunk_with_marks(**options):
            chunk = make_chunk(**options)
            for layer in chunk.decoder.layers:
                for name, parameter in layer.named_parameters():
                    is_matrix = re.search(r"linear_\w+\.weight$", name)
                    parameter.is_fp8 = bool(is_matrix) and layer.layer_number > 1
            return chunk

        def quantized_apart(
            parameters, *args, group=param_and_grad_buffer.group_params_for_buffers
        ):
            # A CPU cannot train on uint8 storage, so only the grouping goes by that dtype.
            with mock.patch.object(param_and_grad_buffer, "_param_uses_quantized_storage", _is_fp8):
                groups = group(parameters, *args)
            return {_Apart(key): members for key, members in groups.items()}

        harness._chunk = chunk_with_marks
        for module in (param_and_grad_buffer, distrib_optimizer, distributed_data_parallel):
            module.group_params_for_buffers = quantized_apart

    def before_saving(self, names, optimizer):
        for parameter in filter(_is_fp8, names):
            parameter.data.copy_(parameter.data.to(torch.float8_e4m3fn))
        _record_args(
            fp8_param_gather=True,
            first_last_layers_bf16=True,
            num_layers_at_start_in_bf16=1,
            num_layers_at_end_in_bf16=0,
        )


def _is_fp8(parameter):
    return getattr(parameter, "is_fp8", False)


@dataclass(frozen=True)
class _Apart:
    """Tells buffers apart as its key does, but has each of them hold bfloat16."""

    key: object
    param_dtype = torch.bfloat16

    def __getattr__(self, name):
        return getattr(self.key, name)


class WithoutArgs(Imitation):
    """Bridge's trainer saves no `args`, so only run_config.yaml describes the model."""

    def before_saving(self, names, optimizer):
        _edit_saved_state(lambda state: {key: one for key, one in state.items() if key != "args"})
