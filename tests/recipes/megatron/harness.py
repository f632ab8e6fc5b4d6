"""Megatron's own start-up, GPT model and training step, for a job that is given by its flags."""

from recipes.megatron import cpu_shim

# isort: split
import contextlib
import functools
import inspect
import io
import logging
import shlex
import sys
from unittest.mock import MagicMock

import megatron.core
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import distrib_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.utils import get_model_config
from megatron.training import arguments, checkpointing, get_args, global_vars, initialize, training

from recipes import ranks

RELEASE = ".".join(megatron.core.__version__.split(".")[:2])
# Newer releases keep the settings and the counters of a job in objects beside `args`.
HAS_RUN_CONFIG = hasattr(global_vars, "get_run_config")
SEQUENCE = 8
MICRO_BATCH = 2
MICRO_BATCHES = 2

_FUSIONS = "bias-dropout bias-gelu bias-swiglu gradient-accumulation masked-softmax rope"
_FLAGS = f"""
    --distributed-backend gloo --use-cpu-initialization --transformer-impl local
    {" ".join(f"--no-{kernel}-fusion" for kernel in _FUSIONS.split())} --no-persist-layer-norm
    --tokenizer-type NullTokenizer --seq-length {SEQUENCE} --max-position-embeddings 16
    --micro-batch-size {MICRO_BATCH} --train-iters 10 --lr 0.01 --init-method-std 0.3
    --attention-dropout 0 --hidden-dropout 0
    --save-interval 100 --eval-interval 100 --eval-iters 0 --rerun-mode disabled --no-one-logger
"""


def _allow_sequence_parallel_norms():
    """Experts under TP need sequence parallelism, and Megatron allows it only with fused norms."""
    make_norm = WrappedTorchNorm.__new__

    def patched(cls, config, *args, **kwargs):
        is_parallel = config.sequence_parallel
        config.sequence_parallel = False
        norm = make_norm(cls, config, *args, **kwargs)
        config.sequence_parallel = is_parallel
        for parameter in norm.parameters():
            parameter.sequence_parallel = is_parallel
        return norm

    WrappedTorchNorm.__new__ = patched


def _allow_release_012():
    """It counts on apex, Transformer Engine and an older torch."""
    sys.modules["fused_layer_norm_cuda"] = MagicMock()
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.legacy.model import fused_layer_norm
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    def layer_norm(hidden, weight, bias, shape, epsilon):
        return torch.nn.functional.layer_norm(hidden, shape, weight, bias, epsilon)

    fused_layer_norm.fused_layer_norm_affine = layer_norm
    filesystem_async._write_item = functools.partial(
        filesystem_async._write_item, serialization_format=SerializationFormat.TORCH_SAVE
    )
    checkpointing.is_te_min_version = lambda *_: False
    distrib_optimizer.quantize_param_shard = lambda *_: None


def _keep_rotary_cache_on_cpu():
    class TorchWithoutDevices:
        def __getattr__(self, name):
            return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)

    rotary_pos_embedding.torch = TorchWithoutDevices()


def _set_globals(args):
    if not HAS_RUN_CONFIG:
        global_vars.set_global_variables(args)
        return
    from megatron.training import argument_utils

    model = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    global_vars.set_global_variables(args, config)
    if global_vars.get_train_state() is None:
        global_vars._set_train_state()
    args.padded_vocab_size = config.tokenizer.padded_vocab_size


def counters():
    """The object that has the job's `consumed_train_samples`."""
    return global_vars.get_train_state() if HAS_RUN_CONFIG else get_args()


def load_checkpoint(folder, model, optimizer=None, scheduler=None):
    """Megatron's own loader. Without an optimizer it takes only the weights."""
    has_state = optimizer is not None
    if HAS_RUN_CONFIG:
        options = {"load_dir": folder, "restore_training_state": has_state}
    else:
        args, options = get_args(), {}
        args.load, args.no_load_optim, args.consumed_train_samples = folder, not has_state, 0
    iteration, _ = checkpointing.load_checkpoint(model, optimizer, scheduler, **options)
    return iteration


def save_checkpoint(folder, form, step, model, optimizer, scheduler):
    args = get_args()
    for settings in (args, *([global_vars.get_run_config().checkpoint] if HAS_RUN_CONFIG else [])):
        settings.save, settings.ckpt_format = folder, form
    args.use_dist_ckpt = form != "torch"
    counters().step = step
    checkpointing.save_checkpoint(step, model, optimizer, scheduler, 0)


def _run_quietly(job):
    cpu_shim.enter_rank()
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            job()
        except SystemExit as stop:
            # It rejects some checkpoints by printing why and exiting with status 0.
            raise RuntimeError(f"Megatron gave up:\n{printed.getvalue()[-2000:]}") from stop


def launch(fn, world, **kwargs):
    """Runs `fn(**kwargs)` on ranks that are forked from this process, with its imports."""
    ranks.launch(_run_quietly, world, start_method="fork", job=functools.partial(fn, **kwargs))


def start(flags, layout):
    """Sets up Megatron's globals and process groups on this rank. Returns its `args`."""
    replicas = layout.world // layout.tp // layout.pp
    batch = f"--global-batch-size {MICRO_BATCH * MICRO_BATCHES * replicas}"
    command = f"pretrain_gpt.py {_FLAGS} {batch} {layout.megatron_flags()} {flags}"
    sys.argv = shlex.split(command)
    args = arguments.parse_args()
    args.sequence_parallel = layout.tp > 1 and args.num_experts is not None
    arguments.validate_args(args)
    _set_globals(args)
    args.batch_p2p_sync = False
    parallel_state.initialize_model_parallel(
        layout.tp,
        layout.pp,
        args.virtual_pipeline_model_parallel_size,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )
    torch.cuda.device_count = lambda: 1
    initialize._set_random_seed(args.seed)
    return args


def _legacy_chunk(config, ends):
    from megatron.legacy.model import GPTModel as LegacyModel

    # Its attention takes views of the pieces.
    torch.split = lambda whole, *args, **kwargs: [
        piece.contiguous() for piece in whole.split(*args, **kwargs)
    ]
    return LegacyModel(config, num_tokentypes=0, parallel_output=True, **ends)


def _chunk(pre_process=True, post_process=True, vp_stage=None, **_):
    args = get_args()
    config = arguments.core_transformer_config_from_args(args)
    ends = {"pre_process": pre_process, "post_process": post_process}
    if getattr(args, "use_legacy_models", False):
        return _legacy_chunk(config, ends)
    stage = {"vp_stage": vp_stage} if "vp_stage" in inspect.signature(GPTModel).parameters else {}
    if args.num_experts:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, use_transformer_engine=False, normalization=args.normalization, **stage
        )
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            qk_layernorm=args.qk_layernorm, normalization=args.normalization
        )
    return GPTModel(
        config,
        spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        **ends,
        **stage,
    )


def build_for_training(provider=_chunk):
    """This rank's wrapped chunks, its optimizer and its scheduler."""
    return training.setup_model_and_optimizer(
        model_provider_func=provider, model_type=ModelType.encoder_or_decoder
    )


def build_in_float32():
    """This rank's bare chunks, in a precision that lets logits be compared closely."""
    configs = [global_vars.get_run_config().model.transformer] if HAS_RUN_CONFIG else []
    for settings in (get_args(), *configs):
        settings.params_dtype, settings.bf16, settings.fp16 = torch.float32, False, False
    return training.get_model(_chunk, ModelType.encoder_or_decoder, wrap_with_ddp=False)


def _inputs(tokens):
    length = tokens.shape[1]
    is_hidden = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return tokens, torch.arange(length).expand_as(tokens), is_hidden


def train(model, optimizer, scheduler, steps, seed=None):
    """Each data-parallel rank has batches of its own, unless `seed` picks those of all."""
    args, config = get_args(), get_model_config(model[0])
    config.finalize_model_grads_func = finalize_model_grads
    config.grad_scale_func = optimizer.scale_loss
    config.batch_p2p_sync = config.deallocate_pipeline_outputs = False

    def forward(generator, chunk):
        shape = (2, MICRO_BATCH, SEQUENCE)
        tokens, labels = torch.randint(args.vocab_size, shape, generator=generator)
        return chunk(*_inputs(tokens), labels=labels), lambda losses: (losses.float().mean(), {})

    seed = parallel_state.get_data_parallel_rank() if seed is None else seed
    generators = [torch.Generator().manual_seed(seed) for _ in model]
    for _ in range(steps):
        optimizer.zero_grad()
        for chunk in model:
            chunk.train().zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=generators,
            model=model,
            num_microbatches=MICRO_BATCHES,
            seq_length=SEQUENCE,
            micro_batch_size=MICRO_BATCH,
            forward_only=False,
        )
        has_stepped, *_ = optimizer.step()
        assert has_stepped, "the gradients overflowed"
        scheduler.step(args.global_batch_size)


def from_all(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


@torch.no_grad()
def logits_of(chunks, tokens):
    """On every rank, as [batch, sequence, padded vocabulary]. One stage runs at a time."""
    stages = parallel_state.get_pipeline_model_parallel_group()
    passed_on = None
    for number, chunk in enumerate(chunks):
        if len(chunks) > 1:
            parallel_state.set_virtual_pipeline_model_parallel_rank(number)
        for stage in range(dist.get_world_size(stages)):
            if stage == dist.get_rank(stages):
                chunk.eval().set_input_tensor(passed_on)
                passed_on = chunk(*_inputs(tokens)).clone()
            passed_on = from_all(passed_on, stages)[stage]
    return torch.cat(from_all(passed_on, parallel_state.get_tensor_model_parallel_group()), dim=-1)


_allow_sequence_parallel_norms()
_keep_rotary_cache_on_cpu()
if RELEASE == "0.12":
    _allow_release_012()
