"""The models of the DeepSpeed cases. Each takes tokens and returns a loss."""

import re

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from recipes.models import Block
from recipes.zero.runs import Run
from recipes.zero.shims import deepspeed

_CUTS = {
    0: r"word_embeddings|dense_h_to_4h|\.(q|k|v|gate|up)_proj|lm_head",
    1: r"(dense_4h_to_h|\.o_proj|down_proj)\.weight",
}


def cut_axis(name):
    """The axis along which tensor parallelism cuts a parameter or its slots, or None."""
    return next((axis for axis, pattern in _CUTS.items() if re.search(pattern, name)), None)


def next_token_loss(logits, tokens):
    return functional.cross_entropy(logits.float().transpose(1, 2), tokens.roll(-1, 1))


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        vocab, dim, hidden = run.sizes
        self.oddities = run.oddities
        self._keep_in_fp32_modules_strict = list(run.float32)
        self.embed = nn.Embedding(vocab, dim)
        self.blocks = nn.Sequential(*(Block(dim, hidden) for _ in range(run.depth)))
        self.head = nn.Linear(dim, vocab)
        if run.tied:
            self.head.weight = self.embed.weight
        if run.oddities:
            self.gain = nn.Parameter(torch.rand(()))
            self.shift = nn.Parameter(torch.rand(1))
            self.conv = nn.Conv1d(dim, dim, 3, padding="same", groups=dim)
            self.register_buffer("running", torch.rand(dim))
            self.register_buffer("seen", torch.randint(2**40, 2**41, ()))
            self.register_buffer("mask", torch.rand(3, 5) < 0.5)
            self.register_buffer("scratch", torch.rand(4), persistent=False)
        if run.float32:
            for layer in (self.embed, *(block.up for block in self.blocks)):
                _compute_in_float32(layer, run)
        self.moe = nn.ModuleList(_moe_layer(run) for _ in range(2 if run.experts else 0))

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.oddities:
            x = self.gain * self.conv(x.mT).mT + self.shift
            self.running += x.detach().mean((0, 1))
        x = self.blocks(x)
        for layer in self.moe:
            x = x + layer(x)[0]
        return next_token_loss(self.head(x), tokens)


def _compute_in_float32(layer: nn.Module, run: Run) -> None:
    """Lets a layer have parameters of two types."""

    def forward(x: torch.Tensor) -> torch.Tensor:
        weight = layer.weight.float()
        y = x.float() @ weight.T + layer.bias.float() if x.is_floating_point() else weight[x]
        return y.to({"bf16": torch.bfloat16, "fp16": torch.float16}[run.dtype])

    layer.forward = forward


def _moe_layer(run):
    _, dim, hidden = run.sizes
    expert = nn.Sequential(nn.Linear(dim, hidden), nn.Tanh(), nn.Linear(hidden, dim))
    layer = deepspeed.moe.layer.MoE(dim, expert, run.experts, run.ep, use_rts=False)
    # The experts are made as copies of one, which would hide a mix-up.
    with torch.random.fork_rng():
        torch.manual_seed(int(torch.randint(10**6, ())) + dist.get_rank() % run.ep)
        for parameter in layer.deepspeed_moe.experts.parameters():
            nn.init.normal_(parameter, std=0.2)
    return layer


class Grid:
    """The process groups, with the methods that DeepSpeed asks of an `mpu`."""

    def __init__(self, tp):
        ranks = torch.arange(dist.get_world_size()).view(-1, tp)
        self.size, self.rank = tp, dist.get_rank() % tp
        self.group, _ = dist.new_subgroups_by_enumeration(ranks.tolist())
        self.data_group, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist())
        for kind, group in [
            ("model", self.group),
            ("tensor_model", self.group),
            ("data", self.data_group),
        ]:
            setattr(self, f"get_{kind}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{kind}_parallel_rank", group.rank)
            setattr(self, f"get_{kind}_parallel_world_size", group.size)

    def keep_share(self, module):
        for name, parameter in module.named_parameters():
            if (axis := cut_axis(name)) is not None:
                parameter.data = parameter.data.chunk(self.size, axis)[self.rank].clone()
                parameter.tensor_model_parallel = parameter.model_parallel = self.size > 1

    def _total(self, x):
        total = x.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def summed(self, x):
        """The sum over the tensor ranks; its gradient passes through."""
        return self._total(x) + (x - x.detach())

    def shared(self, x):
        """`x` itself; its gradient is summed over the tensor ranks."""
        x = x.clone()
        if x.requires_grad:
            x.register_hook(self._total)
        return x


class Vocabulary(nn.Module):
    """Embeds tokens, and turns vectors into logits."""

    def __init__(self, run, grid):
        super().__init__()
        self.grid = grid
        self.word_embeddings = nn.Embedding(*run.sizes[:2])
        grid.keep_share(self)

    @property
    def weight(self):
        return self.word_embeddings.weight

    def forward(self, x):
        rows, grid = len(self.weight), self.grid
        padding = (0, 0, rows * grid.rank, rows * (grid.size - 1 - grid.rank))
        table = functional.pad(self.weight, padding)
        return grid.summed(grid.shared(x) @ table.T if x.is_floating_point() else table[x])


class ParallelLayer(nn.Module):
    """Half of a Megatron layer, under its names."""

    def __init__(self, run, grid):
        super().__init__()
        _, dim, hidden = run.sizes
        self.grid = grid
        self.post_attention_layernorm = nn.LayerNorm(dim)
        self.mlp = nn.Module()
        self.mlp.dense_h_to_4h = nn.Linear(dim, hidden)
        self.mlp.dense_4h_to_h = nn.Linear(hidden, dim)
        grid.keep_share(self)

    def forward(self, x):
        up, down = self.mlp.children()
        inner = up(self.grid.shared(self.post_attention_layernorm(x))).tanh()
        return x + self.grid.summed(inner @ down.weight.T) + down.bias


class ParallelNet(nn.Module):
    def __init__(self, run, grid):
        super().__init__()
        self.embedding = Vocabulary(run, grid)
        self.final_layernorm = nn.LayerNorm(run.sizes[1])
        self.layers = nn.Sequential(*(ParallelLayer(run, grid) for _ in range(run.depth)))

    def forward(self, tokens):
        x = self.final_layernorm(self.layers(self.embedding(tokens)))
        return next_token_loss(self.embedding(x), tokens)


def pipeline(run, grid):
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
    from deepspeed.runtime.pipe import topology

    head_fn = (lambda module, x: module(x)) if run.head_fn else None
    layers = [
        *([torch.clone] if run.like_megatron else []),
        TiedLayerSpec("embed", Vocabulary, run, grid),
        *(LayerSpec(ParallelLayer, run, grid) for _ in range(run.depth)),
        torch.tanh,
        LayerSpec(nn.LayerNorm, run.sizes[1]),
        TiedLayerSpec("embed", Vocabulary, run, grid, forward_fn=head_fn),
    ]
    # An axis for tensor ranks changes the names of the layers' files, even if it has one rank.
    if run.like_megatron or run.tp > 1:
        ranks = topology.PipeModelDataParallelTopology(run.pp, run.tp, run.dp)
    else:
        ranks = topology.PipeDataParallelTopology(run.pp, run.dp)
    return PipelineModule(
        layers,
        topology=ranks,
        loss_fn=next_token_loss,
        partition_method="uniform",
        seed_layers=True,
        base_seed=torch.initial_seed(),
        seed_fn=torch.manual_seed,
    )


def causal_lm(run):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**run.hf))
