"""ModelScope's GPT-3, GLM and PLUG with random weights. Needs the modelscope package."""

from recipes.megatron import modelscope_shim as shim

# isort: split
import random
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from recipes.megatron import cpu_shim, folders, hf_answers
from recipes.ranks import launch

LAYERS, VOCABULARY, POSITIONS, HEAD_SIZE = 2, 48, 16, 4


@dataclass(frozen=True)
class Model:
    about: str
    kind: str
    tp: int
    dtype: torch.dtype = torch.float16
    heads: int = 4
    # Whose fields surround the weights: "deepspeed", "trainer" or nobody's.
    saver: str | None = None
    # Where the ranks' files lie in input/.
    folder: str = "model"
    is_on_gpu: bool = False
    is_relative: bool = False
    # The degree to which ModelScope's own converter takes it, for expected/upstream_tp<N>.
    upstream_tp: int | None = None

    @property
    def hidden(self):
        return self.heads * HEAD_SIZE


CASES = {
    "ms_gpt3_tp1": Model("One rank.", "gpt3", 1, upstream_tp=2),
    "ms_gpt3_tp2": Model(
        "Bare state dicts and nothing else.", "gpt3", 2, torch.float32, folder=".", upstream_tp=4
    ),
    "ms_gpt3_tp4_module_fp16": Model(
        "DeepSpeed's fields, and storages on GPUs.",
        "gpt3",
        4,
        heads=8,
        saver="deepspeed",
        is_on_gpu=True,
        upstream_tp=2,
    ),
    "ms_glm_tp2_strided": Model("QKV with a stride of 3.", "glm", 2, saver="deepspeed"),
    "ms_glm_tp2_relative": Model(
        "Relative positions, cut by head.",
        "glm",
        2,
        torch.float32,
        saver="deepspeed",
        folder=".",
        is_relative=True,
    ),
    "ms_glm_tp4_trainer": Model(
        "A tracker file and NumPy's RNG state.",
        "glm",
        4,
        torch.float32,
        saver="trainer",
        folder="2",
    ),
    "ms_plug_tp4_strided": Model(
        "Strides of 3 and 2, a cut bias, and norms in float32.",
        "plug",
        4,
        saver="deepspeed",
        is_on_gpu=True,
    ),
}


def config_of(case):
    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": case.hidden,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": case.heads,
        "max_position_embeddings": POSITIONS,
        "layernorm_epsilon": 1e-5,
    }
    if case.kind == "gpt3":
        return common | {"model_type": "gpt3", "ffn_hidden_size": 2 * case.hidden}
    return common | {
        "model_type": "plugNLG",
        "intermediate_size": 2 * case.hidden,
        "dec_hidden_layers": 1,
    }


def build(case):
    shim.use_newer_interface(case.kind == "gpt3")
    if case.kind == "gpt3":
        model = shim.gpt3.GPT3Model(shim.gpt3.GPT3Config(**config_of(case)))
    elif case.kind == "plug":
        config = shim.plug.PlugNLUConfig(**config_of(case), pre_ln=True, fp32_layernorm=True)
        model = shim.plug.PalmForPreTraining(config)
    else:
        model = shim.glm.GLMModel(
            num_layers=LAYERS,
            vocab_size=VOCABULARY,
            hidden_size=case.hidden,
            num_attention_heads=case.heads,
            embedding_dropout_prob=0,
            attention_dropout_prob=0,
            output_dropout_prob=0,
            max_sequence_length=POSITIONS,
            max_memory_length=0,
            checkpoint_activations=False,
            parallel_output=False,
            relative_encoding=case.is_relative,
            block_position_encoding=not case.is_relative,
        )
    return model.eval().requires_grad_(False)


def probe_of(case, model):
    tokens = torch.tensor(folders.TOKENS)
    length = tokens.shape[1]
    causal = torch.ones(1, 1, length, length).tril()
    if case.kind == "gpt3":
        logits = model(tokens)[0]
    elif case.kind == "plug":
        encoded, decoded = model(
            tokens,
            decode_input_ids=tokens.flip(1),
            decode_attention_mask=causal,
            parallel_output=False,
        )
        logits = torch.cat([torch.cat(shim.from_all(encoded), dim=-1), decoded])
    else:
        positions = torch.arange(length).expand_as(tokens)
        in_blocks = torch.stack([positions, positions // 3], dim=1)
        logits = model(tokens, positions if case.is_relative else in_blocks, causal)[0]
    return {"tokens": tokens, "logits": logits}


def _cut_of(tensor):
    """ModelScope's own parallel parameters only have a mark, and are cut by rows."""
    return getattr(tensor, "cut", (0, 1) if getattr(tensor, "model_parallel", False) else None)


def _joined(tensor):
    if not _cut_of(tensor):
        return tensor
    axis, stride = _cut_of(tensor)
    by_rank = [piece.chunk(stride, axis) for piece in shim.from_all(tensor)]
    return torch.cat([part for segment in zip(*by_rank, strict=True) for part in segment], axis)


def _with_savers_fields(case, weights):
    if case.saver == "deepspeed":
        progress = {"global_steps": 2, "global_samples": 8, "skipped_steps": 0}
        unused = {"optimizer": None, "lr_scheduler": None, "csr_tensor_module_names": set()}
        return {"module": weights, "mp_world_size": case.tp, "dp_world_size": 1} | progress | unused
    if case.saver == "trainer":
        return {
            "module": weights,
            "iteration": 2,
            "random_rng_state": random.getstate(),
            "np_rng_state": np.random.get_state(),
            "torch_rng_state": torch.get_rng_state(),
            "cuda_rng_state": torch.cuda.get_rng_state(),
            "rng_tracker_states": {},
        }
    return weights


def _save(case):
    cpu_shim.enter_rank()
    model, rank = build(case), dist.get_rank()
    for name, parameter in model.named_parameters():
        values = 0.3 * folders.noise(parameter.shape, name, rank if _cut_of(parameter) else 0)
        parameter.copy_((values + name.lower().endswith("norm.weight")).to(case.dtype))
    probe = probe_of(case, model)
    for name, module in model.to(case.dtype).named_modules():
        if case.kind == "plug" and "LayerNorm" in name:
            module.float()
    whole = {name: _joined(one) for name, one in model.state_dict(keep_vars=True).items()}
    if case.is_on_gpu:
        torch.serialization.location_tag = lambda _: f"cuda:{rank}"
    file = Path("input", case.folder, f"mp_rank_{rank:02}_model_states.pt")
    torch.save(_with_savers_fields(case, model.state_dict()), file)
    if rank == 0:
        folders.save_answer("model", whole)
        folders.save_answer("logits", probe)


def _require_same_logits(case, model, weights):
    model.load_state_dict(weights)
    torch.testing.assert_close(
        probe_of(case, model), folders.load_answer("logits"), rtol=0, atol=1e-4
    )


def _prove_on_one_rank(case):
    cpu_shim.enter_rank()
    weights = folders.load_answer("model")
    _require_same_logits(case, build(case), weights)
    if (case.kind, case.folder) == ("gpt3", "model"):
        sizes = {"n_embd": case.hidden, "n_inner": 2 * case.hidden, "n_head": case.heads}
        sizes |= {"n_layer": LAYERS, "n_positions": POSITIONS, "vocab_size": VOCABULARY}
        config = {"model_type": "gpt2"} | sizes
        translated = hf_answers.from_megatron(weights, config)
        hf_answers.save_proved(translated, config, folders.load_answer("logits"))


def _convert_upstream(case):
    cpu_shim.enter_rank()
    model, folder = build(case), f"expected/upstream_tp{case.upstream_tp}"
    shim.convert_megatron_checkpoint(model, "input", folder)
    own = torch.load(f"{folder}/mp_rank_{dist.get_rank():02}_model_states.pt")
    _require_same_logits(case, model, own)


def _write_side_files(case):
    if case.saver == "trainer":
        Path("input/latest_checkpointed_iteration.txt").write_text(case.folder)
    if case.folder != "model":
        return
    if case.kind == "glm":
        card = {"task": "text-summarization", "pipeline": {"type": "mglm-text-summarization"}}
    else:
        folders.write_json("input/config.json", config_of(case))
        sizes = "world_size tensor_model_parallel_size checkpoint_tensor_model_parallel_size"
        card = {
            "task": "text-generation",
            "model": {"type": case.kind},
            "pipeline": {"type": f"{case.kind}-generation"},
            "megatron": dict.fromkeys(sizes.split(), case.tp),
        }
    folders.write_json("input/configuration.json", {"framework": "pytorch"} | card)


def make(case):
    Path("input", case.folder).mkdir(parents=True)
    _write_side_files(case)
    for step, world in (
        (_save, case.tp),
        (_prove_on_one_rank, 1),
        (_convert_upstream, case.upstream_tp),
    ):
        if world:
            launch(step, world, start_method="fork", case=case)
    made_with = f"modelscope {version('modelscope')}, torch {torch.__version__}"
    folders.describe(about=case.about, made_with=made_with, real=False)


if __name__ == "__main__":
    folders.main(CASES, make, __doc__)
