"""Runs of transformers 4, published files, optimizers, and models that the table cannot know."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from architectures.tiny_models import blank_copy, save_run, tiny_model
from checks import assert_same_tensors, read_tensors
from convert.folders import TO_HF, load_model, read_json
from reshard.dcp import Reader

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TO_DCP = ("--to", "dcp")


def loaded(folder, like):
    tree = {"model": blank_copy(like)}
    dcp.load(tree, checkpoint_id=folder)
    return tree["model"]


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(read_json(path) | changes))


def respell_files(folder, change):
    tensors = dict(change(*item) for item in read_tensors(folder).items())
    save_file({n: t.contiguous() for n, t in tensors.items()}, f"{folder}/model.safetensors")
    return tensors


def with_vision_model(name, tensor):
    return name.replace("vision_tower.", "vision_tower.vision_model."), tensor


def test_a_llava_of_transformers_4_gets_the_names_that_it_was_published_with(reshard):
    model = tiny_model("llava")
    model.save_pretrained("base")
    published = respell_files("base", with_vision_model)
    save_run(
        dict(with_vision_model(*item) for item in model.state_dict().items()), "old", model.config
    )
    save_run(model.state_dict(), "new", model.config)

    for run, options in {"old": [], "new": ["--like", "base"], "base": []}.items():
        reshard("convert", run, f"{run}-out", *TO_HF, *options)
        assert_same_tensors(read_tensors(f"{run}-out"), published)
    reshard("convert", "base", "back", *TO_DCP)
    assert_same_tensors(loaded("back", model.state_dict()), model.state_dict())


def test_a_config_chooses_the_rules_of_a_submodel(reshard):
    text = tiny_model("mixtral").config.to_dict()
    model = tiny_model("llava", text_config=text)
    model.save_pretrained("base")
    save_run(model.state_dict(), "run", model.config)
    reshard("convert", "run", "out", *TO_HF)
    assert_same_tensors(read_tensors("out"), read_tensors("base"))


def test_stacks_that_were_published_transposed_are_turned_and_followed(reshard):
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 4}
    model = tiny_model("qwen3_vl_moe", vision_config=vision)
    model.save_pretrained("base")
    published = respell_files("base", lambda n, t: (n, t.mT if ".experts." in n else t))
    assert_same_tensors(load_model("base", type(model)).state_dict(), model.state_dict())

    reshard("convert", "base", "run", *TO_DCP)
    assert_same_tensors(loaded("run", model.state_dict()), model.state_dict())
    served = blank_copy(model.state_dict())
    dcp.load(served, storage_reader=Reader("base"))
    assert_same_tensors(served, model.state_dict())
    reshard("convert", "run", "out", *TO_HF, "--like", "base")
    assert_same_tensors(read_tensors("out"), published)


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [
        ("openai-community/gpt2", AutoModelForCausalLM),
        ("google-bert/bert-base-cased", AutoModelForMaskedLM),
    ],
)
def test_a_downloaded_model_starts_sharded(reshard, name, auto_class):
    """GPT-2's files lack the base's prefix, and BERT's have the old names of a norm's tensors."""
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    live = auto_class.from_pretrained(folder).state_dict()
    reshard("convert", folder, "start", *TO_DCP, "--dp", 4, "--no-sync")
    assert_same_tensors(loaded("start", live), live)


@pytest.fixture
def trained(reshard):
    """A Mixtral after one step, saved as transformers 5 runs it, and as transformers 4 did."""
    model = tiny_model("mixtral")
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.arange(40).reshape(2, 20)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    state = get_optimizer_state_dict(model, optimizer)
    save_run(model.state_dict(), "new", model.config, optimizer=state)

    def as_files(tensors):
        model.save_pretrained("files", state_dict=dict(tensors))
        return read_tensors("files")

    slots = {
        slot: as_files({name: own[slot] for name, own in state["state"].items()})
        for slot in ("exp_avg", "exp_avg_sq")
    }
    weights = as_files(model.state_dict())
    old_state = {
        "state": {
            n: {"step": torch.tensor(1.0)} | {s: slots[s][n] for s in slots} for n in weights
        },
        "param_groups": [state["param_groups"][0] | {"params": list(weights)}],
    }
    save_run(weights, "old", model.config, optimizer=old_state)
    return model, state, old_state


@pytest.mark.parametrize(("source", "job"), [("old", "new"), ("new", "old")])
def test_the_optimizer_moves_with_its_weights_to_the_names_of_a_job(reshard, trained, source, job):
    reshard("convert", source, "out", "--like", job, "--verify")
    for part in "model", "optimizer":
        assert_same_tensors(
            reshard.merged("out", "--part", part), reshard.merged(job, "--part", part)
        )


def test_a_run_keeps_the_live_names_that_it_has(reshard, trained):
    reshard("convert", "old", "out", "--dp", 2)
    assert_same_tensors(reshard.merged("out"), reshard.merged("old"))


def test_the_reader_gives_a_new_job_the_optimizer_of_an_old_one(trained):
    model, state, _ = trained
    tree = {
        "model": blank_copy(model.state_dict()),
        "optimizer": {"state": {n: blank_copy(s) for n, s in state["state"].items()}},
    }
    dcp.load(tree, storage_reader=Reader("old"))
    for name, slots in state["state"].items():
        assert_same_tensors(tree["optimizer"]["state"][name], slots)


def test_experts_at_different_steps_cannot_become_one_parameter(reshard, trained):
    model, _, old_state = trained
    late = "model.layers.0.block_sparse_moe.experts.2.w1.weight"
    old_state["state"][late]["step"] = torch.tensor(5.0)
    save_run(read_tensors("files"), "uneven", model.config, optimizer=old_state)
    reshard.refuses("convert", "uneven", "out", "--like", "new", saying=[late, "--no-optimizer"])


def test_two_spellings_are_one_model_even_without_a_config(reshard, trained):
    for run in "old", "new":
        Path(run, "config.json").unlink()
    assert "optimizer" in reshard.json("diff", "old", "new")["parts"]


@pytest.mark.parametrize("to", ["fsdp", "fsdp-full", "fsdp-ranks", "deepspeed"])
def test_every_target_for_a_job_gets_live_names(reshard, to):
    model = tiny_model("mixtral")
    model.save_pretrained("base")
    reshard("convert", "base", "out", "--to", to, "--dp", 2, "--verify")
    assert_same_tensors(reshard.merged("out"), model.state_dict())


def test_diff_names_the_expert_that_differs(reshard):
    model = tiny_model("qwen3_moe")
    model.save_pretrained("base")
    model.model.layers[1].mlp.experts.down_proj.data[2, 0, 0] += 1
    save_run(model.state_dict(), "run")
    result = json.loads(reshard.run("diff", "run", "base", "--json").stdout)
    assert [one["name"] for one in result["differences"]] == [
        "model.layers.1.mlp.experts.2.down_proj.weight"
    ]


@pytest.mark.parametrize(
    "changes", [{"model_type": "acme"}, {"auto_map": {"AutoModelForCausalLM": "own.Model"}}]
)
def test_a_model_that_the_table_cannot_know_keeps_its_names(reshard, changes):
    model = tiny_model("mixtral")
    save_run(model.state_dict(), "run", model.config)
    edit_config("run", **changes)
    Path("run/own.py").touch()
    assert "keep their names" in reshard("convert", "run", "out", *TO_HF).stderr
    assert_same_tensors(read_tensors("out"), model.state_dict())


LOST = {
    "the last layer": ("llama", "model.layers.1.", "model.layers.1"),
    "a layer of a tower": (
        "llava",
        "vision_tower.encoder.layers.0.",
        "vision_tower.encoder.layers.0",
    ),
    "a layer of a decoder": ("t5", "decoder.block.1.", "decoder.block.1"),
    "the last expert": ("mixtral", "layers.0.block_sparse_moe.experts.3.", "3 of 4 experts"),
    "an expert between others": ("qwen3_moe", "layers.1.mlp.experts.1.", "layers.1.mlp.experts.1."),
    "a part of an expert": ("mixtral", "layers.1.block_sparse_moe.experts.3.w3", "experts.3.w3"),
}


@pytest.mark.parametrize("loss", LOST)
def test_a_lost_layer_or_expert_is_found(reshard, loss):
    model_type, lost, named = LOST[loss]
    tiny_model(model_type).save_pretrained("whole")
    # What the user leaves out is not lost.
    reshard("convert", "whole", "in", *TO_HF, "--exclude", f"*{lost}*", "--verify")
    reshard.refuses("convert", "in", "out", *TO_HF, saying=[named])
    verdict = reshard.run("verify", "in")
    assert verdict.returncode == 1 and named in verdict.stdout


def test_inspect_names_the_class_and_a_command_that_works(reshard):
    base = tiny_model("llama")
    base.save_pretrained("BASE")
    reward = tiny_model("llama", "LlamaForSequenceClassification")
    save_run(reward.state_dict(), "with config", base.config)
    save_run(reward.state_dict(), "without")
    assert reshard.json("inspect", "with config")["architecture"] == type(reward).__name__
    assert reshard.json("inspect", "without")["architecture"] is None

    lines = [reshard("inspect", run).stdout.splitlines()[-1] for run in ("with config", "without")]
    assert lines[0].endswith("reshard convert 'with config' model --to hf")
    reshard(*lines[1].split()[3:])
    assert_same_tensors(load_model("model", type(reward)).state_dict(), reward.state_dict())


def test_a_layer_that_has_lost_all_its_experts_is_found(reshard):
    model = tiny_model("mixtral")
    kept = {n: t for n, t in model.state_dict().items() if "layers.1.mlp.experts" not in n}
    save_run(kept, "run", model.config)
    reshard.refuses("convert", "run", "out", *TO_HF, saying=["layers.1.mlp.experts"])


def test_a_job_does_not_start_from_a_short_stack(reshard):
    tiny_model("qwen3_moe").save_pretrained("whole")
    reshard("convert", "whole", "in", *TO_HF, "--exclude", "*.experts.3.*")
    reshard.refuses("convert", "in", "out", *TO_DCP, saying=["3 of 4 experts"])


def test_layers_are_counted_by_the_configs_of_transformers_4(reshard):
    """Those have a flat language model, or leave the defaults out of its section."""
    for model_type in "qwen2_5_vl", "llava":
        model = tiny_model(model_type)
        kept = {n: t for n, t in model.state_dict().items() if "language_model.layers.1." not in n}
        save_run(kept, model_type, model.config)
        config = read_json(f"{model_type}/config.json")
        if model_type == "llava":
            del config["text_config"]["num_hidden_layers"]
        else:
            config = config.pop("text_config") | config
        Path(model_type, "config.json").write_text(json.dumps(config))
        reshard.refuses("convert", model_type, "out", *TO_HF, saying=["language_model.layers.1"])


def test_a_run_is_not_cut_short_by_its_config(reshard):
    shallow = tiny_model("llama")
    shallow.save_pretrained("base")
    deep = tiny_model("llama", num_hidden_layers=3).state_dict()
    save_run(deep, "run")
    save_run(deep, "described", shallow.config)
    reshard.refuses("convert", "run", "out", *TO_HF, "--like", "base", saying=["model.layers.2."])
    reshard.refuses("convert", "described", "out", *TO_HF, saying=["model.layers.2."])


def test_a_tensor_under_both_spellings_is_refused(reshard):
    model = tiny_model("llava")
    twice = model.state_dict() | {"language_model.model.norm.weight": torch.rand(32)}
    save_run(twice, "run", model.config)
    reshard.refuses("convert", "run", "out", *TO_HF, saying=["collide", "norm.weight"])


def test_only_stacks_that_are_quantized_keep_their_shape(reshard):
    model = tiny_model("mixtral")
    codes = "model.layers.0.mlp.experts.down_proj"
    weights = model.state_dict()
    save_run(weights | {codes: weights[codes].to(torch.float8_e4m3fn)}, "run", model.config)
    edit_config("run", quantization_config={"quant_method": "fp8"})
    assert codes in reshard("convert", "run", "out", *TO_HF, "--quiet").stderr
    assert [name for name, tensor in read_tensors("out").items() if tensor.ndim == 3] == [codes]


def test_a_square_stack_beside_transposed_ones_is_refused(reshard):
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 4}
    text = tiny_model("qwen3_vl_moe_text", moe_intermediate_size=16).config.to_dict()
    tiny_model("qwen3_vl_moe", vision_config=vision, text_config=text).save_pretrained("base")
    respell_files("base", lambda n, t: (n, t.mT if ".experts." in n else t))
    reshard.refuses("convert", "base", "out", *TO_DCP, saying=["gate_up_proj", "transposed"])


def test_the_trainers_optimizer_has_live_names_beside_saved_weights(reshard, trained):
    model, state, _ = trained
    model.save_pretrained("checkpoint")
    torch.save(state, "checkpoint/optimizer.bin")
    reshard("convert", "checkpoint", "out", *TO_DCP, "--verify")
    assert_same_tensors(
        reshard.merged("out", "--part", "optimizer"), reshard.merged("new", "--part", "optimizer")
    )


def test_a_module_that_holds_the_live_model_gets_its_names(reshard):
    model = tiny_model("llava", text_config=tiny_model("mixtral").config.to_dict())
    model.save_pretrained("base")
    reshard("convert", "base", "out.ckpt", "--to", "lightning", "--rename", "*=model.*", "--verify")
    assert_same_tensors(torch.load("out.ckpt")["state_dict"], model.state_dict(prefix="model."))
