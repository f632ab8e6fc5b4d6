"""The training run behind each DeepSpeed case."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Run:
    stage: int
    dp: int
    dtype: str = "bf16"
    # "net", "mpu" (tensor parallel by hand), "pipeline", "autotp" or "trainer".
    model: str = "net"
    tp: int = 1
    pp: int = 1
    # The vocabulary, the width, and the width inside a layer.
    sizes: tuple[int, int, int] = (23, 13, 19)
    depth: int = 2
    # The config of a transformers model.
    hf: dict | None = None
    tied: bool = False
    # Tiny and 3-d parameters, and buffers of several types.
    oddities: bool = False
    experts: int = 0
    ep: int = 1
    # A pipeline's first layer is a function, and the client state says how tensors are cut.
    like_megatron: bool = False
    # A pipeline calls its head through a forward_fn.
    head_fn: bool = False
    # Regular expressions: the frozen parameters, and those of each group after the first.
    frozen: str = "^$"
    groups: tuple[str, ...] = ()
    # More settings for zero_optimization, and for the rest of ds_config.
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    client_state: dict = field(default_factory=dict)
    # The steps after which it saves.
    saves: tuple[int, ...] = (3,)
    tag: str | None = None
    saves_frozen: bool = True

    @property
    def world(self):
        return self.dp * self.tp * self.pp

    def changed(self, **changes):
        """The job that resumes. Naming a stage asks for ZeRO itself, not for BF16_Optimizer."""
        config = {k: v for k, v in self.config.items() if k != "data_types"}
        return replace(self, **{"config": config if "stage" in changes else self.config} | changes)


NO_DECAY = (r"bias$|norm\.",)
TRAINER_GROUPS = (r"bias$|norm\.|\.ln_",)
BF16_OPTIMIZER = {"data_types": {"grad_accum_dtype": "fp32"}}
_WARMUP = {"warmup_min_lr": 0.002, "warmup_max_lr": 0.01, "warmup_num_steps": 10}
_EVERYTHING = {
    "tied": True,
    "oddities": True,
    "frozen": r"blocks\.0\.down",
    "groups": NO_DECAY,
    "config": {"scheduler": {"type": "WarmupLR", "params": _WARMUP}},
    "client_state": {"epoch": 7, "note": "kept"},
}
_SMALL = {"sizes": (11, 7, 9), "depth": 1}
_EVEN = {"sizes": (22, 13, 18), "tp": 2, "groups": NO_DECAY}
_TOKENS = {"vocab_size": 37, "bos_token_id": 1, "eos_token_id": 2}
_GPT2 = _TOKENS | {"model_type": "gpt2", "n_embd": 12, "n_layer": 2, "n_head": 2, "n_positions": 17}
_LLAMA = _TOKENS | {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}

RUNS = {
    "stage0-dp2-fp32": Run(0, 2, "fp32"),
    "stage0-dp2-bf16": Run(0, 2),
    "bf16opt-dp3": Run(1, 3, tied=True, groups=NO_DECAY, config=BF16_OPTIMIZER),
    "zero1-dp2-fp32": Run(1, 2, "fp32"),
    "zero1-dp3-bf16-frozen": Run(1, 3, frozen=r"^embed|blocks\.0\.up", groups=NO_DECAY),
    "zero2-dp4-bf16": Run(2, 4, **_EVERYTHING),
    "zero2-dp3-fp16": Run(2, 3, "fp16", groups=("bias$", "^embed")),
    "zero2-dp4-tiny-group": Run(2, 4, oddities=True, groups=("^gain|^shift",)),
    "zero2-dp3-round-robin": Run(2, 3, groups=NO_DECAY, zero={"round_robin_gradients": True}),
    "zero2-dp2-elastic": Run(
        2,
        2,
        "fp32",
        sizes=(23, 13, 18),
        depth=1,
        groups=NO_DECAY,
        zero={"elastic_checkpoint": True},
    ),
    "zero2-dp2-two-tags": Run(2, 2, saves=(9, 10), **_SMALL),
    "zero2-dp4-fused-adam": Run(
        2, 4, groups=NO_DECAY, config={"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
    ),
    "zero3-dp4-bf16": Run(3, 4, zero={"stage3_param_persistence_threshold": 0}, **_EVERYTHING),
    "zero3-dp2-fp32": Run(3, 2, "fp32", tag="final"),
    "zero3-dp3-fp16-subgroups": Run(
        3,
        3,
        "fp16",
        groups=NO_DECAY,
        zero={"sub_group_size": 100, "stage3_param_persistence_threshold": 20},
    ),
    "zero3-dp2-two-tags": Run(3, 2, saves=(2, 3), **_SMALL),
    # Rank 10 sorts before rank 2 as text.
    "zero2-dp11": Run(2, 11, saves=(10,), **_SMALL),
    "zero3-dp12": Run(3, 12, **_SMALL),
    "zero3-dp2-exclude-frozen": Run(3, 2, frozen=r"^embed|^head|blocks\.0", saves_frozen=False),
    "trainer-llama-zero3-dp2": Run(
        3, 2, model="trainer", hf=_LLAMA | {"tie_word_embeddings": True}, groups=TRAINER_GROUPS
    ),
    "trainer-gpt2-zero2-dp3": Run(2, 3, model="trainer", hf=_GPT2, groups=TRAINER_GROUPS),
    "pipe-pp2-dp2-zero1": Run(1, 2, "fp16", "pipeline", pp=2, depth=3, groups=NO_DECAY),
    "pipe-pp3-stage0": Run(0, 1, "fp32", "pipeline", pp=3, depth=3, head_fn=True),
    "mpu-tp2-dp2-zero1": Run(1, 2, model="mpu", **_EVEN),
    "autotp-llama-tp2-dp2-zero2": Run(
        2, 2, model="autotp", tp=2, hf=_LLAMA | {"vocab_size": 38, "intermediate_size": 24}
    ),
    "moe-ep2-dp4-zero2": Run(2, 4, sizes=(17, 9, 11), depth=1, experts=4, ep=2),
    "3d-pp2-tp2-dp2": Run(
        1, 2, model="pipeline", pp=2, depth=3, like_megatron=True, config=BF16_OPTIMIZER, **_EVEN
    ),
    "old-0.14-zero2-dp3": Run(2, 3, tied=True, frozen=r"blocks\.1\.norm", groups=NO_DECAY),
    "old-0.14-zero1-dp4-tiny-group": Run(1, 4, oddities=True, groups=("^gain|^shift",)),
    "old-0.14-stage0-bf16-dp2": Run(0, 2, groups=NO_DECAY),
    "old-0.14-pipe-pp2-dp2": Run(1, 2, "fp32", "pipeline", pp=2),
    "old-0.8-zero2-dp3-tied": Run(
        2, 3, "fp16", tied=True, frozen=r"blocks\.1\.norm", groups=NO_DECAY
    ),
}

UNIVERSAL = {
    "universal-from-zero2": "zero2-dp3-fp16",
    "universal-from-zero3": "zero3-dp4-bf16",
    "universal-from-autotp": "autotp-llama-tp2-dp2-zero2",
}


def run_of(case):
    return RUNS[UNIVERSAL.get(case, case)]
