"""Models small enough to keep their checkpoints in the repository."""

import torch
from torch import nn


class Tiny(nn.Module):
    """Two square layers, as in accelerate's own merge test."""

    def __init__(self, width=16):
        super().__init__()
        self.linear1 = nn.Linear(width, width)
        self.linear2 = nn.Linear(width, width)
        self.width = width

    def forward(self, x):
        return self.linear2(self.linear1(x).relu())

    def random_batch(self):
        return torch.randn(8, self.width)


class Block(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.up = nn.Linear(dim, hidden)
        self.down = nn.Linear(hidden, dim)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """A language model whose default sizes make uneven shards.

    `head` has 2 rows unless it is tied, so from 3 ranks on some shards are empty.
    """

    def __init__(self, vocab=37, dim=14, hidden=23, depth=2, tied=False, buffers=False):
        super().__init__()
        self.vocab = vocab
        self.embed = nn.Embedding(vocab, dim)
        self.layers = nn.ModuleList(Block(dim, hidden) for _ in range(depth))
        self.head = nn.Linear(dim, vocab if tied else 2, bias=not tied)
        if tied:
            self.head.weight = self.embed.weight
        if buffers:
            self.register_buffer("seen", torch.randint(1000, ()))
            self.register_buffer("gain", torch.rand(1))
            self.register_buffer("mask", torch.rand(3, 5) > 0.5)

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    def random_batch(self):
        """Every token, so that every row of the embedding gets a gradient."""
        return torch.stack([torch.randperm(self.vocab) for _ in range(2)])


def adapted_net(adapter_name="default", rank=3):
    """A `Net` with a DoRA adapter, and a norm that peft trains and saves whole.

    Each of the two has its own rule for the names that peft saves.
    """
    # Imported here because most cases are made without it.
    import peft

    config = peft.LoraConfig(
        r=rank,
        target_modules=["up", "down"],
        use_dora=True,
        modules_to_save=["norm"],
        init_lora_weights=False,
    )
    return peft.get_peft_model(Net(depth=1, tied=True), config, adapter_name)


def tiny_llama(tied, dtype=torch.float32, **config):
    """transformers' own Llama, with two layers."""
    # Imported here because the cases for old versions of torch are made without it.
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=28,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
        **config,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype)
