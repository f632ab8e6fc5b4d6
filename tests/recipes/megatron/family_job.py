"""A Megatron job for a model of any family: it loads, gives logits, trains and saves."""

from recipes.megatron import harness, stand_ins

# isort: split
import functools
import pickle
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.activations import fast_gelu
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm import mamba_mixer
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from megatron.training import arguments, get_args, training

from recipes.megatron import load_check


def _hybrid_stack(config):
    """Takes the halves of an ordinary layer for those of attention and of MLPs."""
    whole = gpt_layer_specs.get_gpt_layer_with_transformer_engine_submodules

    def layer(parts, *names):
        kept = {name: getattr(parts, name) for name in names}
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**kept))

    plain = whole(qk_layernorm=config.qk_layernorm)
    projections = mamba_mixer.MambaMixerSubmodules(
        in_proj=stand_ins.NormLinear, out_proj=stand_ins.RowParallelLinear
    )
    mixer = ModuleSpec(mamba_mixer.MambaMixer, submodules=projections)
    mamba = MambaLayerSubmodules(mixer=mixer, mamba_bda=plain.mlp_bda)
    delta_net = whole()
    delta_net.self_attention = variants.get_gated_delta_net_module_spec(config, stand_ins.Layers())
    step = multi_token_prediction.get_mtp_layer_spec_for_backend(None, stand_ins.Layers())
    steps = multi_token_prediction.MultiTokenPredictionBlockSubmodules([step])
    layers = HybridStackSubmodules(
        mamba_layer=ModuleSpec(MambaLayer, submodules=mamba),
        gdn_layer=layer(delta_net, "self_attention", "self_attn_bda"),
        attention_layer=layer(plain, "self_attention", "self_attn_bda"),
        mlp_layer=layer(plain, "mlp", "mlp_bda"),
        moe_layer=layer(whole(config.num_moe_experts), "pre_mlp_layernorm", "mlp", "mlp_bda"),
        mtp_block_spec=ModuleSpec(
            multi_token_prediction.MultiTokenPredictionBlock, submodules=steps
        ),
        final_norm=stand_ins.Norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


class _WithPlainQueries(MLASelfAttention):
    def _resolve_qk_norm_config(self, submodules):
        plain = {"linear_q_proj": stand_ins.ColumnParallelLinear}
        return super()._resolve_qk_norm_config(submodules) | plain


def _customize(layer, config, custom):
    """Changes a layer's spec as the classes of Megatron-Bridge do for some families."""
    attention = layer.self_attention.submodules
    if config.multi_latent_attention and config.q_lora_rank is None:
        layer.self_attention.module = _WithPlainQueries
    if custom.get("wide_norms"):
        wide = functools.partial(functools.partial, stand_ins.WideNorm)
        attention.q_layernorm = wide(heads=config.num_attention_heads)
        attention.k_layernorm = wide(heads=config.num_query_groups)
    if custom.get("post_norms"):
        attention.linear_proj = layer.mlp.keywords["submodules"].linear_fc2 = stand_ins.LinearNorm
    if custom.get("no_pre_norms"):
        plain = stand_ins.ColumnParallelLinear
        attention.linear_qkv = layer.mlp.keywords["submodules"].linear_fc1 = plain


def _gpt(config, custom, stage, **options):
    has_engine = config.transformer_impl != "local"
    if config.experimental_attention_variant:
        build = variants.get_transformer_block_with_experimental_attention_variant_spec
        block = build(config, stage)
    else:
        block = gpt_layer_specs.get_gpt_decoder_block_spec(config, has_engine, vp_stage=stage)
    for layer in block.layer_specs:
        _customize(layer.submodules, config, custom)
    if config.mtp_num_layers:
        steps = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, has_engine, stage)
        options["mtp_block_spec"] = steps
    return GPTModel(config, block, vp_stage=stage, **options)


def _chunk(custom, pre_process=True, post_process=True, vp_stage=None, pg_collection=None, **_):
    args = get_args()
    config = arguments.core_transformer_config_from_args(args)
    vars(config).update(custom.get("config", {}))
    config.deterministic_mode, config.gdn_kernel_backend = True, "torch"
    if custom.get("gemma"):
        config.gated_linear_unit, config.activation_func = True, fast_gelu
    options = {
        "vocab_size": args.padded_vocab_size,
        "max_sequence_length": args.max_position_embeddings,
        "share_embeddings_and_output_weights": not args.untie_embeddings_and_output_weights,
        "position_embedding_type": args.position_embedding_type,
        "rotary_base": args.rotary_base,
        "rotary_percent": args.rotary_percent,
        "pre_process": pre_process,
        "post_process": post_process,
    }
    if pattern := args.hybrid_layer_pattern:
        ranks = {"pg_collection": pg_collection, "vp_stage": vp_stage}
        stack = _hybrid_stack(config)
        return HybridModel(config, stack, hybrid_layer_pattern=pattern, **ranks, **options)
    model = _gpt(config, custom, vp_stage, **options)
    if custom.get("gemma") and pre_process:
        model.embedding.register_forward_hook(lambda _, __, out: out * config.hidden_size**0.5)
    return model


def _load_weights(folder, model, optimizer):
    """When a strict load fails, Megatron loads what it can and goes on. So this checks."""
    tensors = {
        name: tensor
        for chunk in training.unwrap_model(model)
        for name, tensor in chunk.state_dict(keep_vars=True).items()
        if torch.is_tensor(tensor) and "_extra_state" not in name
    }
    for tensor in tensors.values():
        tensor.data.fill_(torch.nan)
    harness.load_checkpoint(folder, model)
    untouched = [name for name, tensor in tensors.items() if tensor.isnan().any()]
    assert not untouched, f"Megatron did not load {untouched}"
    optimizer.reload_model_params()


def _run_on_rank(flags, layout, custom, actions, tokens, result_file):
    stand_ins.install()
    args = harness.start(f"{flags} --no-load-rng --no-save-rng", layout)
    model, optimizer, scheduler = harness.build_for_training(functools.partial(_chunk, custom))
    logits, step = [], 0
    for action, *operands in actions:
        if action == "load":
            _load_weights(*operands, model, optimizer)
        elif action == "resume":
            step = load_check.resume(*operands, model, optimizer, scheduler)[0]
        elif action == "train":
            harness.train(model, optimizer, scheduler, steps=1, seed=step)
            step += 1
        elif action == "save":
            harness.save_checkpoint(*operands, step, model, optimizer, scheduler)
        else:
            whole = harness.logits_of(training.unwrap_model(model), torch.tensor(tokens))
            logits.append(whole[..., : args.vocab_size].float().numpy())
    if dist.get_rank() == 0:
        result_file.write_bytes(pickle.dumps(logits))


def run(flags, layout, custom, actions, tokens):
    """Takes each of `actions` in turn, and returns what those that say "logits" have given.

    The others are ("load", folder), ("resume", folder), ("train",) and ("save", folder, format).
    Step N has the same batch on all ranks and in all jobs.
    """
    with tempfile.TemporaryDirectory() as scratch:
        result_file = Path(scratch, "result")
        job = {"flags": flags, "layout": layout, "custom": custom, "actions": actions}
        harness.launch(_run_on_rank, layout.world, **job, tokens=tokens, result_file=result_file)
        return pickle.loads(result_file.read_bytes())
