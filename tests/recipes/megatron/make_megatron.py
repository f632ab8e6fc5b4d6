"""Checkpoints that Megatron's own save_checkpoint writes after two steps of training."""

from recipes.megatron import harness

# isort: split
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.training import checkpointing

from recipes.megatron import answers, folders, hf_answers, imitations
from recipes.megatron.layout import Layout
from recipes.megatron.spelling import as_in_torch_dist, as_local

STEPS = 2


@dataclass(frozen=True)
class Run:
    about: str
    layout: Layout
    # Megatron's flags: those that shape the model, and those of the format and the optimizer.
    model: str
    saving: str
    # transformers' model_type, if the case is to have expected/hf.
    hf: str | None = None
    release: str = "0.19"
    # Most tokenizers know the size themselves, and leave args.vocab_size at None.
    hides_vocabulary: bool = False
    imitation: imitations.Imitation | None = None


def gpt2(layers, hidden=16, heads=4, width=32, vocabulary=50):
    return (
        f"--num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} "
        f"--ffn-hidden-size {width} --vocab-size {vocabulary} --make-vocab-size-divisible-by 8"
    )


def llama(layers, *more, heads=8, groups=4, width=24, tied=False, bias=False, **sizes):
    flags = [
        gpt2(layers, heads=heads, width=width, **sizes),
        f"--kv-channels 4 --group-query-attention --num-query-groups {groups}",
        "--swiglu --normalization RMSNorm --position-embedding-type rope",
        "" if bias else "--disable-bias-linear",
        "" if tied else "--untie-embeddings-and-output-weights",
    ]
    return " ".join(filter(None, [*flags, *more]))


def small(layers, *more, **options):
    return llama(layers, *more, heads=4, groups=2, **options)


def experts(dispatcher="alltoall"):
    return f"--num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type {dispatcher}"


TORCH, DIST = "--ckpt-format torch", "--ckpt-format torch_dist"
BARE = "--no-save-optim --no-save-rng"
FP16 = "--fp16 --initial-loss-scale 16"
WEIGHTS = f"{TORCH} --bf16 {BARE}"
ADAM = "--bf16 --no-save-rng"
ZERO = "--bf16 --use-distributed-optimizer"
QK_NORM, LEGACY = "--qk-layernorm", "--use-legacy-models"
SCALED_ROPE = "--use-rope-scaling --rope-scaling-factor 32"
SHARED_GATE = "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate"

CASES = {
    "torch_tp1_llama": Run("One rank.", Layout(), llama(4), WEIGHTS, "llama"),
    "torch_tp2_llama": Run(
        "TP 2 in float32, with RNG state.",
        Layout(tp=2),
        llama(2, hidden=32),
        f"{TORCH} --no-save-optim",
        "llama",
    ),
    "torch_tp4_groups2": Run(
        "More ranks than query groups.", Layout(tp=4), llama(2, groups=2), WEIGHTS, "llama"
    ),
    "torch_tp4_swiglu_bias": Run(
        "A gated bias, in float16; args lack the size of the vocabulary.",
        Layout(tp=4),
        llama(2, bias=True, vocabulary=70),
        f"{TORCH} {FP16} {BARE}",
        "llama",
        hides_vocabulary=True,
    ),
    "torch_tp2_pp2_qwen2_tied": Run(
        "A QKV bias, and an embedding that the last stage repeats.",
        Layout(tp=2, pp=2),
        llama(4, "--add-qkv-bias --rotary-base 1000000 --norm-epsilon 1e-6", tied=True),
        WEIGHTS,
        "qwen2",
    ),
    "torch_pp2_vpp2_qwen3": Run(
        "Virtual stages.", Layout(pp=2, vpp=2), small(8, QK_NORM), WEIGHTS, "qwen3"
    ),
    "torch_pp3_uneven": Run(
        "Uneven stages.", Layout(pp=3, stages=(1, 3, 2)), small(6), WEIGHTS, "llama"
    ),
    "torch_ep2_mixtral": Run(
        "Expert ranks, whose folders look like stages.",
        Layout(ep=2),
        llama(2, experts()),
        WEIGHTS,
        "mixtral",
    ),
    "torch_tp2_ep2_mixtral": Run(
        "Experts that are cut too.",
        Layout(tp=2, ep=2),
        llama(2, experts("allgather")),
        WEIGHTS,
        "mixtral",
    ),
    "torch_tp2_ep2_etp1": Run(
        "Whole experts on the tensor ranks, so the folders form no grid.",
        Layout(tp=2, ep=2, etp=1),
        llama(2, experts("allgather")),
        WEIGHTS,
        "mixtral",
    ),
    "torch_pp2_ep2_qwen3moe": Run(
        "Stages and experts.",
        Layout(pp=2, ep=2),
        small(2, QK_NORM, experts(), width=16),
        WEIGHTS,
        "qwen3_moe",
    ),
    "torch_tp2_gpt2_adam": Run(
        "The plain optimizer.", Layout(tp=2), gpt2(2), f"{TORCH} --bf16", "gpt2"
    ),
    "torch_tp2_fp32_adam": Run(
        "The plain optimizer in float32, which has no master weights.",
        Layout(tp=2),
        small(2, "--add-qkv-bias", tied=True, width=12),
        f"{TORCH} --no-save-rng",
    ),
    "torch_vpp2_adam": Run(
        "One plain optimizer for two virtual stages.",
        Layout(pp=2, vpp=2),
        small(4, tied=True, width=12),
        f"{TORCH} {ADAM}",
    ),
    "torch_pp2_adam_groups": Run(
        "Flags that move parameters to other groups of the optimizer.",
        Layout(pp=2),
        small(2, QK_NORM, "--decoupled-lr 0.02 --apply-wd-to-qk-layernorm", width=4),
        f"{TORCH} {ADAM}",
    ),
    "torch_ep2_adam": Run(
        "A chain of two plain optimizers.",
        Layout(ep=2),
        small(2, experts(), width=4),
        f"{TORCH} {ADAM}",
    ),
    "torch_tp2_dp2_distopt": Run(
        "The distributed optimizer.", Layout(tp=2, dp=2), llama(2), f"{TORCH} {ZERO}", "llama"
    ),
    "torch_tp2_pp2_distopt_tied": Run(
        "A tied embedding, which has its own bucket.",
        Layout(tp=2, pp=2),
        small(2, QK_NORM, tied=True, width=20),
        f"{TORCH} {ZERO} --no-save-rng",
        "qwen3",
    ),
    "torch_vpp2_distopt": Run(
        "The distributed optimizer with virtual stages.",
        Layout(pp=2, vpp=2),
        small(4, tied=True, width=12),
        f"{TORCH} {ZERO} --no-save-rng",
    ),
    "torch_ep2_distopt": Run(
        "A chain of two distributed optimizers.",
        Layout(ep=2),
        small(2, experts(), width=4),
        f"{TORCH} {ZERO} --no-save-rng",
    ),
    "dist_tp2_pp2_llama": Run(
        "Stacked layers.", Layout(tp=2, pp=2), llama(4), f"{DIST} --bf16 --no-save-optim", "llama"
    ),
    "dist_ep2_mixtral": Run(
        "Stacked experts.", Layout(ep=2), llama(2, experts()), f"{DIST} --bf16 {BARE}", "mixtral"
    ),
    "dist_ep2_dense_first": Run(
        "Layers that differ, and so are not stacked.",
        Layout(ep=2),
        small(3, QK_NORM, "--moe-ffn-hidden-size 8 --moe-layer-freq [0,1,1]", experts()),
        f"{DIST} --bf16 {BARE}",
        "qwen3_moe",
    ),
    "dist_tp2_adam": Run(
        "The plain optimizer in torch_dist.", Layout(tp=2), small(2, width=12), f"{DIST} {ADAM}"
    ),
    "dist_dp2_optim_buckets": Run(
        "Flat buckets without names.", Layout(dp=2), llama(2), f"{DIST} {ZERO}", "llama"
    ),
    "dist_tp2_pp2_optim_buckets": Run(
        "Flat buckets on each rank of a grid, with a tied embedding.",
        Layout(tp=2, pp=2),
        small(2, QK_NORM, tied=True, width=16),
        f"{DIST} {ZERO} --no-save-rng",
    ),
    "dist_ep2_optim_buckets": Run(
        "Flat buckets of a chain of two optimizers.",
        Layout(ep=2),
        small(2, experts(), width=12),
        f"{DIST} {ZERO} --no-save-rng",
    ),
    "dist_tp2_dp2_optim_reshardable": Run(
        "Optimizer state in the shapes of the weights.",
        Layout(tp=2, dp=2),
        llama(2, QK_NORM, tied=True),
        f"{DIST} {ZERO} --dist-ckpt-optim-fully-reshardable",
        "qwen3",
    ),
    "torch021_tp2_distopt": Run(
        "Texts for the keys of the buffers, and train_state.pt.",
        Layout(tp=2),
        small(2, SCALED_ROPE, width=12),
        f"{TORCH} {ZERO} --no-save-rng",
        release="0.21",
    ),
    "dist021_pp2_optim_buckets": Run(
        "Flat buckets, train_state.pt and a weight decay of its own for norms.",
        Layout(pp=2),
        small(2, "--add-qkv-bias --rmsnorm-weight-decay-mult 0.5", width=12),
        f"{DIST} {ZERO} --no-save-rng",
        "qwen2",
        "0.21",
    ),
    "dist021_shared_gate_buckets": Run(
        "A shared expert whose gate comes before its matrices in the buffers.",
        Layout(),
        small(1, experts(), SHARED_GATE, width=4),
        f"{DIST} {ZERO} --no-save-rng",
        release="0.21",
    ),
    "dist021_tp2_without_args": Run(
        "Only run_config.yaml describes it, as in Megatron-Bridge.",
        Layout(tp=2),
        small(2, "--rotary-base 500000", width=12),
        f"{DIST} {ZERO} --no-save-rng",
        "llama",
        "0.21",
        imitation=imitations.WithoutArgs(),
    ),
    "dist021_pp2_fp8_buckets": Run(
        "A buffer of its own for the weights that are kept in FP8.",
        Layout(pp=2),
        small(2, width=12),
        f"{DIST} {ZERO} --no-save-rng",
        release="0.21",
        imitation=imitations.Fp8Parameters(),
    ),
    **{
        f"{name}_remainders": Run(
            f"Remainders for master weights, {how}.",
            Layout(tp=2),
            small(1, width=12),
            f"{saving} {ZERO} --no-save-rng",
            release="0.21",
            imitation=imitations.Remainders(),
        )
        for name, saving, how in [
            ("dist021_buckets", DIST, "as int16"),
            ("dist021_named", f"{DIST} --dist-ckpt-optim-fully-reshardable", "as float32"),
            ("torch021", TORCH, "as float32 in flat buffers"),
        ]
    },
    "dist012_tp2_pp2_gpt2": Run(
        "With common.pt.", Layout(tp=2, pp=2), gpt2(2), f"{DIST} --no-save-optim", "gpt2", "0.12"
    ),
    "dist012_tp2_dp2_optim": Run(
        "Optimizer state in flat tiles.",
        Layout(tp=2, dp=2),
        llama(2),
        f"{DIST} {ZERO}",
        "llama",
        "0.12",
    ),
    "legacy_tp2_llama": Run(
        "The legacy model.", Layout(tp=2), llama(2, LEGACY, hidden=32), WEIGHTS, "llama", "0.12"
    ),
    "legacy_tp2_pp2_gpt2": Run(
        "The legacy model with word_embeddings_for_head.",
        Layout(tp=2, pp=2),
        f"{gpt2(4)} {LEGACY}",
        f"{TORCH} {FP16} {BARE}",
        "gpt2",
        "0.12",
    ),
}


def _train_and_save(run):
    args = harness.start(f"{run.model} {run.saving} --save input", run.layout)
    imitation = run.imitation or imitations.Imitation()
    imitation.before_building()
    model, optimizer, scheduler = harness.build_for_training()
    names = answers.names_of(model)
    # Norms and biases start out constant, and experts alike, which would hide a mix-up.
    for parameter, name in names.items():
        if ".layers." in name or "norm" in name:
            piece = answers.piece_number(parameter, name)
            parameter.data += 0.2 * folders.noise(parameter.shape, name, piece)
    optimizer.reload_model_params()
    harness.train(model, optimizer, scheduler, STEPS)
    harness.counters().consumed_train_samples = STEPS * args.global_batch_size
    imitation.before_saving(names, optimizer)
    if run.hides_vocabulary:
        args.vocab_size = None
    checkpointing.save_checkpoint(STEPS, model, optimizer, scheduler, 0)

    parts = {"model": answers.live_weights(names)}
    if not args.no_save_optim:
        master, parts["optimizer"], _ = answers.live_optimizer(optimizer, names)
        if args.params_dtype != torch.float32:
            parts["master"] = master
    precise = harness.build_in_float32()
    for copy, parameter in zip(answers.names_of(precise), names, strict=True):
        copy.data.copy_(parameter)
    tokens = torch.tensor(folders.TOKENS)
    parts["logits"] = {"tokens": tokens, "logits": harness.logits_of(precise, tokens)}
    if dist.get_rank() == 0:
        spell = as_in_torch_dist if args.ckpt_format == "torch_dist" else str
        for part, tensors in parts.items():
            folders.save_answer(part, {spell(name): one for name, one in tensors.items()})


def _prove_on_one_rank(run):
    """The joined weights are right if they give the logits that the pieces gave."""
    weights, probe = folders.load_answer("model"), folders.load_answer("logits")
    args = harness.start(f"{run.model} {TORCH}", Layout())
    args.padded_vocab_size = probe["logits"].shape[-1]
    model = harness.build_in_float32()
    unused = {as_local(name): tensor for name, tensor in weights.items()}
    for parameter, name in answers.names_of(model).items():
        parameter.data.copy_(unused.pop(as_local(name)))
    assert not unused, list(unused)
    logits = harness.logits_of(model, probe["tokens"])
    torch.testing.assert_close(logits, probe["logits"], rtol=0, atol=1e-4)
    if run.hides_vocabulary:
        args.vocab_size = None
    if run.hf:
        config = hf_answers.config_from_args(run.hf, args)
        hf_answers.save_proved(hf_answers.from_megatron(weights, config), config, probe)


def make(run):
    harness.launch(_train_and_save, run.layout.world, run=run)
    harness.launch(_prove_on_one_rank, 1, run=run)
    folders.describe(
        about=run.about,
        made_with=f"Megatron core {run.release}, torch {torch.__version__}",
        real=run.imitation is None,
        needs="The size of the vocabulary." if run.hides_vocabulary else None,
        megatron_flags=run.model,
    )


if __name__ == "__main__":
    of_this_release = {name: run for name, run in CASES.items() if run.release == harness.RELEASE}
    folders.main(of_this_release, make, __doc__)
