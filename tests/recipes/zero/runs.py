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
    # AutoTP reorders some of its rows, so their places are found by their values. Needs "fp32".
    has_fused_weights: bool = False
    tied: bool = False
    # Tiny and 3-d parameters, and buffers of several types.
    oddities: bool = False
    # Words in the names of the parameters that the model asks to keep in float32.
    float32: tuple[str, ...] = ()
    # Adam counts its steps in the group, as apex's and Transformer Engine's do.
    counts_in_group: bool = False
    # Ulysses. These ranks are among the `dp`.
    sequence_ranks: int = 1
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


# The options of `convert` that stand for a run's fields.
OPTIONS = {"dp": "--dp", "tp": "--tp", "pp": "--pp", "stage": "--zero-stage", "dtype": "--dtype"}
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
_TWO_GROUPS = _SMALL | {"groups": NO_DECAY}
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
_CODEGEN = _TOKENS | {
    "model_type": "codegen",
    "n_embd": 32,
    "n_layer": 1,
    "n_head": 16,
    "rotary_dim": 2,
    "n_positions": 16,
    "n_inner": 8,
    "vocab_size": 12,
}
_BIGCODE = _GPT2 | {"model_type": "gpt_bigcode", "n_embd": 16, "n_layer": 1, "n_head": 4}
_PHI3 = _LLAMA | {"model_type": "phi3", "num_hidden_layers": 1, "pad_token_id": 0}
_NEOX = _LLAMA | {"model_type": "gpt_neox", "num_hidden_layers": 1, "intermediate_size": 8}
_FALCON = {
    "model_type": "falcon",
    "new_decoder_architecture": True,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_kv_heads": 2,
    "num_hidden_layers": 1,
    "ffn_hidden_size": 8,
    "vocab_size": 12,
}
# A layout of the user's own, in which a weight and its bias have two sections.
_SECTIONS = {
    "use_default_specs": False,
    "layer_specs": [
        {"patterns": [r".*h_to_4h\.weight$"], "partition_type": "column", "shape": [2, -1]},
        {"patterns": [r".*4h_to_h\.weight$"], "partition_type": "row", "shape": [-1, 2]},
    ],
}
OWN_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
OWN_SCHEDULER = {
    "scheduler": {"type": "WarmupDecayLR", "params": _WARMUP | {"total_num_steps": 20}}
}


def fused(hf: dict, **tensor_parallel: object) -> Run:
    config = {"tensor_parallel": tensor_parallel}
    return Run(1, 1, "fp32", "autotp", tp=2, hf=hf, has_fused_weights=True, config=config)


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
    "zero2-dp4-fused-adam": Run(2, 4, groups=NO_DECAY, config=OWN_ADAM),
    "zero2-dp2-cpu-adam": Run(
        2,
        2,
        zero={"offload_optimizer": {"device": "cpu"}},
        config=OWN_ADAM | OWN_SCHEDULER,
        **_TWO_GROUPS,
    ),
    "zero2-dp2-step-in-group": Run(2, 2, counts_in_group=True, **_TWO_GROUPS),
    "zero2-dp3-param-alignment": Run(
        2, 3, zero={"parameter_alignment": True, "round_robin_gradients": True}, **_TWO_GROUPS
    ),
    "zero3-dp2-float32-kept": Run(
        3, 2, float32=("up.bias", "embed"), zero={"sub_group_size": 40}, **_TWO_GROUPS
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
    "autotp-codegen-tp2": fused(_CODEGEN),
    "autotp-bigcode-tp2": fused(_BIGCODE),
    "moe-ep2-dp4-zero2": Run(2, 4, sizes=(17, 9, 11), depth=1, experts=4, ep=2),
    "3d-pp2-tp2-dp2": Run(
        1, 2, model="pipeline", pp=2, depth=3, like_megatron=True, config=BF16_OPTIMIZER, **_EVEN
    ),
    "old-0.19-autotp-codegen-tp2": fused(_CODEGEN),
    "old-0.19-autotp-falcon-tp2": fused(_FALCON),
    "old-0.19-autotp-phi3-tp2": fused(_PHI3),
    "old-0.19-autotp-sections-tp2": fused(_NEOX, partition_config=_SECTIONS),
    "old-0.19-zero3-dp4-ulysses": Run(3, 4, sequence_ranks=2, frozen="^head", **_SMALL),
    "old-0.14-zero2-dp3": Run(2, 3, tied=True, frozen=r"blocks\.1\.norm", groups=NO_DECAY),
    "old-0.14-zero1-dp4-tiny-group": Run(1, 4, oddities=True, groups=("^gain|^shift",)),
    "old-0.14-stage0-bf16-dp2": Run(0, 2, groups=NO_DECAY),
    "old-0.14-pipe-pp2-dp2": Run(1, 2, "fp32", "pipeline", pp=2),
    "old-0.8-zero2-dp3-tied": Run(
        2, 3, "fp16", tied=True, frozen=r"blocks\.1\.norm", groups=NO_DECAY
    ),
}

# Cases that are refused without these partition rules. Their answers are in expected/with-rules.
RULES = {
    "old-0.19-autotp-phi3-tp2": [
        {"match": "*.qkv_proj.weight", "axis": 0, "sections": [2, 1, 1]},
        {"match": "*.gate_up_proj.weight", "axis": 0, "sections": 2},
    ]
}

UNIVERSAL = {
    "universal-from-zero2": "zero2-dp3-fp16",
    "universal-from-zero3": "zero3-dp4-bf16",
    "universal-from-autotp": "autotp-llama-tp2-dp2-zero2",
}


def run_of(case):
    return RUNS[UNIVERSAL.get(case, case)]
