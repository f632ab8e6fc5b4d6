"""Imports ModelScope's model classes over a stand-in for megatron_util, which needs a GPU.

The stand-in only runs forward. Each parameter that it cuts has the `cut` (axis, stride).
"""

from recipes.megatron import cpu_shim  # noqa: F401

# isort: split
import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import transformers.models.gpt2.modeling_gpt2  # noqa: F401  It must not see the false deepspeed.
from torch import nn
from torch.nn import functional

_PACKAGES = ["models/nlp/gpt3", "models/nlp/plug", "models/nlp/mglm/model", "utils/nlp"]
_ABSENT = """
    apex apex.normalization apex.normalization.fused_layer_norm deepspeed
    megatron_util megatron_util.global_vars megatron_util.model megatron_util.model.fused_softmax
    modelscope.outputs modelscope.utils.logger modelscope.utils.nlp.distributed
    modelscope.utils.streaming_output modelscope.utils.torch_utils
"""


def from_all(tensor):
    pieces = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, tensor.detach().contiguous())
    return pieces


def _cut_parameter(*shape, axis=0, stride=1):
    parameter = nn.Parameter(torch.zeros(shape).chunk(dist.get_world_size(), axis)[0].clone())
    parameter.cut = (axis, stride)
    return parameter


class _ParallelLinear(nn.Module):
    # GPT-3 uses the newer interface, which gives the bias beside the output.
    returns_pair = False

    def forward(self, hidden):
        product = self.reduce(functional.linear(hidden, self.weight))
        if self.skips_bias:
            return product, self.bias
        return (product + self.bias, None) if self.returns_pair else product + self.bias


class _ColumnParallel(_ParallelLinear):
    def __init__(self, input_size, output_size, stride=1, skip_bias_add=False, **_):
        super().__init__()
        self.skips_bias = skip_bias_add
        self.weight = _cut_parameter(output_size, input_size, stride=stride)
        self.bias = _cut_parameter(output_size, stride=stride)

    def reduce(self, product):
        return product


class _RowParallel(_ParallelLinear):
    def __init__(self, input_size, output_size, skip_bias_add=False, **_):
        super().__init__()
        self.skips_bias = skip_bias_add
        self.weight = _cut_parameter(output_size, input_size, axis=1)
        self.bias = nn.Parameter(torch.zeros(output_size))

    def reduce(self, product):
        return sum(from_all(product))


class _ParallelEmbedding(nn.Module):
    def __init__(self, tokens, hidden_size, **_):
        super().__init__()
        self.weight = _cut_parameter(tokens, hidden_size)

    def forward(self, tokens):
        return functional.embedding(tokens, torch.cat(from_all(self.weight)))


def use_newer_interface(is_newer):
    _ParallelLinear.returns_pair = is_newer


def _skip_package_imports():
    """ModelScope's __init__ files would import all of its dependencies."""
    root = Path(importlib.util.find_spec("modelscope").origin).parent
    for leaf in map(Path, _PACKAGES):
        for folder in (leaf, *leaf.parents):
            package = ModuleType(".".join(["modelscope", *folder.parts]))
            package.__path__ = [str(root / folder)]
            sys.modules[package.__name__] = package
    sys.modules.update({name: MagicMock(__spec__=None) for name in _ABSENT.split()})
    sys.modules["modelscope.models"].TorchModel = nn.Module
    sys.modules["modelscope.utils.streaming_output"].StreamingOutputMixin = object
    sys.modules["deepspeed"].checkpointing.is_configured.return_value = False


def _replace_kernels():
    def masked_softmax(_fp16, _bf16, _mask_type, _is_fused, hide, _in_fp32, scale):
        return lambda scores, mask: hide(scores * (scale or 1), mask).softmax(-1)

    sys.modules["apex.normalization.fused_layer_norm"].FusedLayerNorm = nn.LayerNorm
    sys.modules["megatron_util.model.fused_softmax"].FusedScaleMaskSoftmax = masked_softmax
    kernels = sys.modules["megatron_util.model"]
    kernels.LayerNorm = lambda size, eps, **_: nn.LayerNorm(size, eps)
    kernels.bias_gelu_impl = lambda hidden, bias: functional.gelu(hidden + bias, approximate="tanh")
    scratch = sys.modules["megatron_util.global_vars"].get_global_memory_buffer()
    scratch.get_tensor = lambda shape, *_: torch.zeros(shape)


def _replace_parallelism(mpu):
    def side_by_side(piece):
        return torch.cat(from_all(piece), dim=-1)

    mpu.configure_mock(
        ColumnParallelLinear=_ColumnParallel,
        RowParallelLinear=_RowParallel,
        VocabParallelEmbedding=_ParallelEmbedding,
        get_model_parallel_world_size=dist.get_world_size,
        get_tensor_model_parallel_world_size=dist.get_world_size,
        gather_from_model_parallel_region=side_by_side,
        gather_from_tensor_model_parallel_region=side_by_side,
        copy_to_model_parallel_region=lambda hidden: hidden,
        make_viewless_tensor=lambda inp, **_: inp,
        split_tensor_along_last_dim=lambda x, count: [one.clone() for one in x.chunk(count, -1)],
    )
    mpu.divide = mpu.utils.divide = int.__floordiv__
    mpu.get_cuda_rng_tracker().fork = contextlib.nullcontext
    mpu.LinearWithGradAccumulationAndAsyncCommunication.apply = lambda x, weight, *_: x @ weight.T


def _lend_glm_attention_to_plug(mpu):
    """PLUG's own is part of megatron_util, and lays its weights out in the same way."""
    layers = _load("models.nlp.mglm.model.transformer")

    class SelfAttention(layers.ParallelSelfAttention):
        def forward(self, hidden, mask, is_infer=False):
            return super().forward(hidden, mask)

    class CrossAttention(layers.ParallelCrossAttention):
        def forward(self, hidden, encoded, additive_mask):
            return super().forward(hidden, encoded, additive_mask + 1)

    mpu.GPT2ParallelSelfAttention = SelfAttention
    mpu.PalmParallelCrossAttention = lambda attn_separate, **sizes: CrossAttention(**sizes)
    mpu.BertParallelSelfAttention = lambda separate, **sizes: layers.BertParallelSelfAttention(
        **sizes
    )


def _load(module):
    return importlib.import_module(f"modelscope.{module}")


_skip_package_imports()
_replace_kernels()
_replace_parallelism(sys.modules["megatron_util"].mpu)
_lend_glm_attention_to_plug(sys.modules["megatron_util"].mpu)
sys.modules["modelscope.models.nlp.gpt3"].GPT3Config = _load(
    "models.nlp.gpt3.configuration"
).GPT3Config
gpt3 = _load("models.nlp.gpt3.distributed_gpt3")
glm = _load("models.nlp.mglm.model.modeling_glm")
plug = _load("models.nlp.plug.backbone")
convert_megatron_checkpoint = _load("utils.megatron_utils").convert_megatron_checkpoint
