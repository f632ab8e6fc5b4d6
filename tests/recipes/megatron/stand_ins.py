"""Modules in plain torch for those that Megatron has only on a GPU.

Megatron's own specs then build each model, so they decide its names, its order and its files. The
modules have the parameters of Transformer Engine's, and those of Mamba's kernels.
"""

from recipes.megatron import harness

# isort: split
import importlib
import sys
from types import SimpleNamespace

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.ssm import mamba_mixer
from megatron.core.ssm.gated_delta_net import common as delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.transformer import multi_latent_attention, multi_token_prediction
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.experimental_attention_variant import absorbed_mla
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn import functional


def _norm_parameters(config, size):
    gain = 0.0 if config.layernorm_zero_centered_gamma else 1.0
    values = [gain, 0.0] if config.normalization == "LayerNorm" else [gain]
    made = [nn.Parameter(torch.full((size,), one, dtype=config.params_dtype)) for one in values]
    for parameter in made:
        parameter.sequence_parallel = config.sequence_parallel
    return (*made, None)[:2]


def _normalized(hidden, weight, bias, is_centred, epsilon):
    gain = weight.float() + is_centred
    if bias is None:
        return functional.rms_norm(hidden.float(), gain.shape, gain, epsilon).to(hidden.dtype)
    exact = functional.layer_norm(hidden.float(), gain.shape, gain, bias.float(), epsilon)
    return exact.to(hidden.dtype)


class Norm(nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.is_centred, self.epsilon = config.layernorm_zero_centered_gamma, eps
        self.weight, self.bias = _norm_parameters(config, hidden_size)

    def forward(self, hidden):
        return _normalized(hidden, self.weight, self.bias, self.is_centred, self.epsilon)


class WideNorm(nn.Module):
    """A norm over all heads, of which each tensor rank has some."""

    def __init__(self, config, hidden_size, eps, heads, **_):
        super().__init__()
        self.epsilon, self.ranks = eps, config.tensor_model_parallel_size
        self.weight = nn.Parameter(torch.ones(heads * hidden_size // self.ranks))
        set_tensor_model_parallel_attributes(self.weight, True, 0, 1)

    def forward(self, heads):
        flat = heads.flatten(-2)
        group = harness.parallel_state.get_tensor_model_parallel_group()
        square = all_reduce(flat.square().mean(-1, keepdim=True), group=group) / self.ranks
        return (flat * torch.rsqrt(square + self.epsilon) * self.weight).view_as(heads)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        tensors = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(tensors, prefix, {"weight": 0}, sharded_offsets)


class NormLinear(ColumnParallelLinear):
    def __init__(self, inputs, outputs, *, config, eps=None, **options):
        super().__init__(inputs, outputs, config=config, **options)
        self.epsilon = eps or config.layernorm_epsilon
        linear = dict(self._parameters)
        self._parameters.clear()
        self.layer_norm_weight, self.layer_norm_bias = _norm_parameters(config, inputs)
        self._parameters.update(linear)

    def forward(self, hidden, *args, **options):
        norm = self.layer_norm_weight, self.layer_norm_bias
        hidden = _normalized(hidden, *norm, self.config.layernorm_zero_centered_gamma, self.epsilon)
        return super().forward(hidden, *args, **options)


class LinearNorm(RowParallelLinear):
    """A linear layer with a norm after it, as Megatron-Bridge has for Gemma and EXAONE."""

    def __init__(self, inputs, outputs, *, config, **options):
        super().__init__(inputs, outputs, config=config, **options)
        self.post_layernorm = Norm(config, outputs, config.layernorm_epsilon)

    def forward(self, hidden):
        output, bias = super().forward(hidden)
        return self.post_layernorm(output), bias


class WholeLinear(nn.Linear):
    """A linear layer that each tensor rank has whole."""

    def __init__(self, inputs, outputs, *, config, init_method, bias, **_):
        super().__init__(inputs, outputs, bias, dtype=config.params_dtype)
        init_method(self.weight)
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, hidden):
        return super().forward(hidden), None


class Layers(LocalSpecProvider):
    """Takes the place of the provider of Transformer Engine's layers."""

    def __init__(self, **_):
        super().__init__()

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormLinear

    def layer_norm(self, *_, **__):
        return Norm

    def linear(self):
        return WholeLinear


class _GroupNorm(nn.Module):
    def __init__(self, size, eps, group_size, dtype=None, **_):
        super().__init__()
        self.epsilon, self.group_size = eps, group_size
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype))

    def forward(self, hidden):
        groups = hidden.float().unflatten(-1, (-1, self.group_size))
        unit = functional.rms_norm(groups, (self.group_size,), eps=self.epsilon)
        return (unit.flatten(-2) * self.weight).to(hidden.dtype)


def _convolve_and_scan(projected, kernel, bias, step_bias, decay, *, headdim, ngroups, **options):
    """Mamba-2 in its quadratic form, in which each token attends to all earlier ones."""
    heads, length = len(decay), projected.shape[1]
    gate, mixed, steps = projected.float().split([heads * headdim, len(bias), heads], -1)
    padded = functional.pad(mixed.mT, (kernel.shape[1] - 1, 0))
    mixed = functional.conv1d(padded, kernel.float()[:, None], bias.float(), groups=len(bias))
    state = (len(bias) - heads * headdim) // 2
    values, *others = functional.silu(mixed.mT).split([heads * headdim, state, state], -1)
    values = values.unflatten(-1, (heads, headdim))
    keys, queries = (
        one.unflatten(-1, (ngroups, -1)).repeat_interleave(heads // ngroups, 2) for one in others
    )
    steps = functional.softplus(steps + step_bias)
    totals = (steps * decay).cumsum(1).mT
    is_later = torch.ones(length, length, dtype=torch.bool).triu(1)
    kept = (totals[..., None] - totals[..., None, :]).masked_fill(is_later, -torch.inf).exp()
    output = torch.einsum("bthn,bshn,bhts,bsh,bshp->bthp", queries, keys, kept, steps, values)
    output = output + options["D"].float()[:, None] * values
    return (output.flatten(-2) * functional.silu(gate)).to(projected.dtype)


def _allow_mamba():
    kernels = SimpleNamespace(
        RMSNorm=_GroupNorm,
        mamba_chunk_scan_combined=_convolve_and_scan,
        mamba_split_conv1d_scan_combined=_convolve_and_scan,
    )
    for module in ("layernorm_gated", "ssd_combined"):
        sys.modules[f"mamba_ssm.ops.triton.{module}"] = kernels
    importlib.reload(mamba_mixer)


def _allow_narrow_values():
    """The local attention takes its values to be as wide as its keys."""
    build = DotProductAttention.__init__

    def patched(attention, *args, k_channels=None, v_channels=None, **options):
        build(attention, *args, **options)
        if v_channels is not None:
            heads = attention.num_attention_heads_per_partition
            attention.hidden_size_per_partition = heads * v_channels

    DotProductAttention.__init__ = patched


def _allow_experts_with_biases():
    """An expert adds its bias in place, which autograd refuses for the local layer's output."""
    forward = RowParallelLinear.forward

    def patched(layer, hidden):
        output, bias = forward(layer, hidden)
        # Otherwise the tensor ranks would add up the gradients of different experts.
        if layer.is_expert and bias is not None:
            bias.sequence_parallel = False
        return output.clone(), bias

    RowParallelLinear.forward = patched


def _allow_centred_local_norms():
    make = WrappedTorchNorm.__new__

    def patched(cls, config, *args, **options):
        is_centred = config.layernorm_zero_centered_gamma
        return Norm(config, *args, **options) if is_centred else make(cls, config, *args, **options)

    WrappedTorchNorm.__new__ = patched


def install():
    """Call this on each rank, before it builds a model."""
    provider = "megatron.core.extensions.transformer_engine_spec_provider"
    sys.modules[provider] = SimpleNamespace(TESpecProvider=Layers)
    for module in (multi_latent_attention, absorbed_mla, moe_layer):
        module.TELinear = WholeLinear
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    moe_layer.HAVE_TE = delta_net.HAVE_FLA = True
    _allow_mamba()
    _allow_narrow_values()
    _allow_experts_with_biases()
    _allow_centred_local_norms()
