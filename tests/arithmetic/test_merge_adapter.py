"""`--merge-adapter`. The judge is peft: its own merge, and the logits of its adapted model."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from arithmetic.models import EXPERTS, WIDE, adapted, build, logits_of, shaken
from checks import assert_same_tensors, names_in, read_tensors
from convert.folders import load_model, read_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MERGE = ("convert", "adapter", "out", "--to", "hf", "--merge-adapter", "--like", "base")
TIED = {"tie_word_embeddings": True}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
OSS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32, "head_dim": 8}
ALL = {"target_modules": "all-linear"}
QUERY = {"target_modules": ["q_proj"]}
# Each has a type of model, its settings, and the fields of an adapter.
CASES = {
    "plain": ("llama", {}, ALL),
    "patterns": (
        "llama",
        {},
        {
            "target_modules": ["q_proj", "v_proj"],
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {r"^model\.layers\.\d\.self_attn\.v_proj": 3, "1.self_attn.q_proj": 9},
        },
    ),
    "dora": ("llama", {}, {"target_modules": ["k_proj", "embed_tokens"], "use_dora": True}),
    "embedding": (
        "llama",
        {},
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    ),
    "biases": ("qwen2", {}, QUERY | {"bias": "all", "lora_bias": True}),
    "one layer": ("llama", {}, QUERY | {"layers_to_transform": [1]}),
    "conv1d": ("gpt2", TIED, ALL | {"use_dora": True}),
    "tokens": ("llama", TIED, QUERY | {"trainable_token_indices": [7, 3, 49]}),
    "tokens apart": (
        "llama",
        {},
        QUERY | {"trainable_token_indices": {"embed_tokens": [4], "lm_head": [9, 5]}},
    ),
    "tied copies": (
        "llama",
        TIED,
        QUERY | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "untied copy": ("llama", TIED, QUERY | {"modules_to_save": ["lm_head"]}),
    "experts": ("qwen3_moe", EXPERTS, QUERY | {"target_parameters": [*STACKS, "mlp.gate.weight"]}),
    "one square stack": (
        "qwen3_moe",
        EXPERTS | {"moe_intermediate_size": 16},
        QUERY | {"target_parameters": STACKS[:1]},
    ),
    "square experts": ("gpt_oss", OSS, QUERY | {"target_parameters": STACKS}),
}


def save_pair(base, **fields):
    base.save_pretrained("base")
    live = adapted(base, **fields)
    live.save_pretrained("adapter")
    return live


def save_whole_run(live):
    dcp.save({"model": live.state_dict()}, checkpoint_id="run")
    live.config.save_pretrained("run")
    live.peft_config["default"].save_pretrained("run")


def edit_adapter_config(**fields):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(read_json(path) | fields))


def assert_computes_as(model, live):
    torch.testing.assert_close(logits_of(model), logits_of(live), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_merge_is_that_of_peft(reshard, case):
    model_type, settings, fields = CASES[case]
    live = save_pair(build(model_type, **settings), **fields)
    save_whole_run(live)
    reshard(*MERGE, "--verify")
    reshard("convert", "run", "whole", "--to", "hf", "--merge-adapter")
    assert names_in("out") == names_in("base")
    assert_same_tensors(read_tensors("whole"), read_tensors("out"))
    merged = load_model("out")
    assert_computes_as(merged, live)
    expected = live.merge_and_unload().state_dict()
    torch.testing.assert_close(merged.state_dict(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("stays_tied", [False, True])
def test_lora_on_a_tied_weight_keeps_the_logits_of_the_run(reshard, target, stays_tied):
    live = save_pair(build(**TIED), target_modules=[target], ensure_weight_tying=stays_tied)
    reshard(*MERGE)
    assert read_json("out/config.json")["tie_word_embeddings"] == stays_tied
    assert_computes_as(load_model("out"), live)


@pytest.mark.parametrize("settings", [{}, TIED])
def test_a_grown_vocabulary_reaches_every_target(reshard, settings):
    base = build(**settings)
    base.save_pretrained("base")
    base.resize_token_embeddings(55, mean_resizing=False)
    live = adapted(base, **QUERY)
    live.save_pretrained("adapter", save_embedding_layers=True)
    reshard(*MERGE)
    assert_computes_as(load_model("out"), live)
    for to, *options in [("dcp",), ("megatron", "--tp", 2, "--names", "local")]:
        reshard("convert", "adapter", to, *MERGE[5:], "--to", to, *options, "--verify")
        reshard("convert", to, f"{to}-back", "--to", "hf")
        assert_same_tensors(read_tensors(f"{to}-back"), read_tensors("out"))


@pytest.mark.parametrize(
    ("model_type", "target", "copies"),
    [
        ("llama", "q_proj", ["embed_tokens", "lm_head"]),
        ("gpt_neox", "dense", ["embed_in", "lm_head"]),
    ],
)
def test_new_tokens_are_trained_in_copies_of_the_embeddings(reshard, model_type, target, copies):
    base = build(model_type)
    base.save_pretrained("base")
    base.resize_token_embeddings(55, mean_resizing=False)
    live = adapted(base, target_modules=[target], modules_to_save=copies)
    live.save_pretrained("adapter", save_embedding_layers=True)
    reshard(*MERGE)
    assert_computes_as(load_model("out"), live)


def test_tokens_reach_every_name_of_a_tied_embedding(reshard):
    config = transformers.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4
    )
    base = transformers.T5ForConditionalGeneration(config)
    live = save_pair(base, target_modules=["q"], trainable_token_indices={"shared": [4, 5]})
    reshard(*MERGE)
    merged = load_model("out", type(base)).state_dict()
    torch.testing.assert_close(merged, live.merge_and_unload().state_dict())


def test_a_square_conv1d_is_known_within_another_model(reshard):
    encoder = build("vit", auto=transformers.AutoModel, image_size=8, patch_size=4)
    decoder = build("gpt2", add_cross_attention=True)
    base = transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder)
    live = save_pair(base, target_modules=["c_proj", "q_attn"], fan_in_fan_out=True)
    reshard(*MERGE)
    merged = load_model("out", type(base)).state_dict()
    torch.testing.assert_close(merged, live.merge_and_unload().state_dict())


def test_an_adapter_of_the_model_below_the_head_fits(reshard):
    base = build()
    base.save_pretrained("base")
    live = adapted(base.model, **QUERY)
    live.save_pretrained("adapter")
    reshard(*MERGE)
    merged = load_model("out").model.state_dict()
    torch.testing.assert_close(merged, live.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("model_type", "auto", "target"),
    [
        ("llama", AutoModelForCausalLM, "q_proj"),
        ("bert", transformers.AutoModelForPreTraining, "query"),
        ("bert", transformers.AutoModel, "query"),
    ],
)
def test_a_new_head_takes_the_place_of_the_old_one(reshard, model_type, auto, target):
    build(model_type, auto=auto).save_pretrained("base")
    classifier = AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    live = adapted(classifier, task_type="SEQ_CLS", target_modules=[target])
    live.save_pretrained("adapter")
    reshard(*MERGE)
    assert_computes_as(load_model("out", AutoModelForSequenceClassification), live)


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions_are_merged(reshard, use_dora):
    nn = torch.nn
    layers = {"a": nn.Conv1d(3, 5, 2), "b": nn.Conv2d(3, 5, (2, 4)), "c": nn.Conv3d(2, 3, 2)}
    base = nn.ModuleDict(layers | {"d": nn.Conv2d(5, 5, 1)})
    Path("base").mkdir()
    save_file(base.state_dict(), "base/model.safetensors")
    live = adapted(base, target_modules=list("abcd"), use_dora=use_dora)
    live.save_pretrained("adapter")
    reshard(*MERGE)
    torch.testing.assert_close(read_tensors("out"), dict(live.merge_and_unload().state_dict()))


def test_the_sum_is_rounded_once(reshard):
    live = save_pair(build().bfloat16(), **ALL)
    reshard(*MERGE)
    exact = live.double().merge_and_unload().state_dict()
    narrow = read_tensors("out")
    # Only where a sum is almost a tie may its last bit differ.
    assert sum((narrow[name] != exact[name].bfloat16()).sum() for name in exact) <= 5
    reshard(*MERGE, "--dtype", "fp32", "--force")
    torch.testing.assert_close(read_tensors("out"), {n: t.float() for n, t in exact.items()})


def test_a_run_becomes_fp8_in_one_pass_with_the_same_bits_on_any_threads(reshard):
    live = adapted(build(**WIDE | {"intermediate_size": 1280}), **ALL, use_dora=True)
    save_whole_run(live)
    reshard("convert", "run", "merged", "--to", "hf", "--merge-adapter")
    reshard("convert", "merged", "expected", "--quantize", "fp8")
    for threads in (1, 7):
        options = ["--merge-adapter", "--quantize", "fp8", "--threads", threads]
        reshard("convert", "run", f"out{threads}", "--to", "hf", *options, "--dry-run")
        reshard("convert", "run", f"out{threads}", "--to", "hf", *options, "--verify", "--resume")
        assert_same_tensors(read_tensors(f"out{threads}"), read_tensors("expected"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_hidden_layers": 1}, ["layers.1", "not in the base"]),
        ({"num_hidden_layers": 3}, ["layers.2", "has no adapter"]),
        ({"hidden_size": 16}, ["q_proj", "do not fit"]),
    ],
)
def test_another_base_is_refused(reshard, settings, words):
    build(**settings).save_pretrained("base")
    adapted(build(), **QUERY).save_pretrained("adapter")
    reshard.refuses(*MERGE, saying=words)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"peft_type": "IA3"}, ["IA3"]),
        ({"init_lora_weights": "pissa_niter_4"}, ["pissa", "--ignore-setting"]),
        ({"alora_invocation_tokens": [3]}, ["alora_invocation_tokens"]),
        ({"layer_replication": [[0, 2]]}, ["layer_replication"]),
        ({"use_qalora": True}, ["use_qalora"]),
        ({"of_a_later_release": True}, ["of_a_later_release"]),
        ({"r": 8}, ["rank is 4"]),
        ({"use_dora": True}, ["use_dora"]),
        ({"rank_pattern": {"(": 2}}, ["adapter_config.json", "regular expression"]),
        ({"lora_alpha": None}, ["lora_alpha"]),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(reshard, fields, words):
    save_pair(build(), **QUERY)
    edit_adapter_config(**fields)
    reshard.refuses(*MERGE, saying=words)


def test_what_is_missing_is_named(reshard):
    live = save_pair(build(), **QUERY)
    edit_adapter_config(base_model_name_or_path="org/model")
    reshard.refuses(*MERGE[:-2], saying=["--like", "org/model"])
    reshard.refuses("convert", "base", "out", "--merge-adapter", saying=["no adapter"])
    live.add_adapter("second", copy.deepcopy(live.peft_config["default"]))
    save_whole_run(live)
    reshard.refuses("convert", "run", "out", "--merge-adapter", saying=["second"])
    Path("adapter/adapter_config.json").unlink()
    reshard.refuses(*MERGE, saying=["adapter_config.json", "alpha"])


def test_a_pretrained_model_gives_the_logits_of_peft(reshard):
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.safetensors"])
    config = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
    live = shaken(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config))
    live.save_pretrained("adapter")
    reshard(*MERGE[:-1], folder)
    merged = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(logits_of(merged), logits_of(live), rtol=1e-4, atol=1e-3)


def test_a_grown_bart_gets_a_bias_for_each_token(reshard):
    sizes = {f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("layers", "ffn_dim")}
    sizes |= {"decoder_attention_heads": 4, "max_position_embeddings": 16}
    base = build("bart", auto=transformers.AutoModelForSeq2SeqLM, **sizes | TIED)
    base.final_logits_bias.normal_()
    base.save_pretrained("base")
    base.resize_token_embeddings(53)
    live = adapted(base, **QUERY)
    live.save_pretrained("adapter", save_embedding_layers=True)
    reshard(*MERGE)
    assert_computes_as(type(base).from_pretrained("out"), live)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["wte"]}),
        ("gpt2", {"target_modules": ["wte"]}),
        ("llama", {"target_modules": r".*\.(embed_tokens|q_proj)"}),
        ("llama", {"target_modules": "embed_tokens|.*q_proj|.*embed_tokens"}),
    ],
)
def test_only_what_peft_has_tied_stays_tied(reshard, model_type, fields):
    live = save_pair(build(model_type, **TIED), ensure_weight_tying=True, **fields)
    reshard(*MERGE)
    assert_computes_as(load_model("out"), live)


def save_new_head(model_type, old, new, task, target):
    ids = {"cls_token_id": 1, "sep_token_id": 2}
    build(
        model_type, auto=getattr(transformers, f"AutoModelFor{old}"), **TIED | ids
    ).save_pretrained("base")
    start = getattr(transformers, f"AutoModelFor{new}").from_pretrained("base")
    live = adapted(start, target_modules=[target], task_type=task)
    live.save_pretrained("adapter")
    return live


@pytest.mark.parametrize(
    "case",
    [
        ("bert", "PreTraining", "TokenClassification", "TOKEN_CLS", "query"),
        ("modernbert", "MaskedLM", "SequenceClassification", "SEQ_CLS", "Wqkv"),
        ("bert", "MaskedLM", "QuestionAnswering", "QUESTION_ANS", "query"),
    ],
)
def test_the_task_decides_the_class(reshard, case):
    live = save_new_head(*case)
    reshard(*MERGE)
    own_class = type(live.get_base_model())
    assert read_json("out/config.json")["architectures"] == [own_class.__name__]
    merged = own_class.from_pretrained("out").state_dict()
    torch.testing.assert_close(merged, live.merge_and_unload().state_dict())


def test_a_pooler_that_nobody_saved_is_an_error(reshard):
    save_new_head("bert", "MaskedLM", "SequenceClassification", "SEQ_CLS", "query")
    reshard.refuses(*MERGE, saying=["bert.pooler", "neither"])
