"""--to hf: the weight files, their names and their dtype."""

import json
import struct
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open

from checks import assert_same_tensors, names_in, read_tensors
from command.inputs import TRAINER, prefixed
from convert.folders import TO_HF, load_model, read_json, save_checkpoint
from recipes.models import tiny_llama

INDEX = "model.safetensors.index.json"
SMALL_SHARDS = ("--max-shard-size", "8KB")


@pytest.fixture
def llama(reshard):
    """An untied model, saved in `in`."""
    model = tiny_llama(tied=False)
    save_checkpoint("in", model.state_dict(), model.config)
    return model


def test_a_trainer_checkpoint_becomes_a_model_without_training_state(reshard, cases):
    reshard("convert", cases.input(TRAINER), "out", *TO_HF)
    assert names_in("out") == ["config.json", "model.safetensors"]
    assert_same_tensors(load_model("out").state_dict(), cases.expected(TRAINER))


def test_shards_are_numbered_and_indexed(reshard, llama):
    reshard("convert", "in", "out", *TO_HF, *SMALL_SHARDS)
    shards = sorted(path.name for path in Path("out").glob("*.safetensors"))
    count = len(shards)
    assert count > 1
    assert shards == [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    weights = llama.state_dict()
    assert read_json(f"out/{INDEX}") == {
        "metadata": {
            "total_size": sum(tensor.nbytes for tensor in weights.values()),
            "total_parameters": llama.num_parameters(),
        },
        "weight_map": {name: shard for shard in shards for name in read_tensors(f"out/{shard}")},
    }
    for shard in shards:
        with safe_open(f"out/{shard}", "pt") as file:
            assert file.metadata() == {"format": "pt"}
    assert_same_tensors(load_model("out").state_dict(), weights)


def test_the_header_is_padded_and_the_widest_dtypes_come_first(reshard):
    dtypes = {"a": torch.int8, "b": torch.bfloat16, "c": torch.int64, "d": torch.float32}
    save_checkpoint("in", {name: torch.ones(3, dtype=dtype) for name, dtype in dtypes.items()})
    reshard("convert", "in", "out", *TO_HF)
    data = Path("out/model.safetensors").read_bytes()
    (size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + size])
    assert size % 8 == 0
    assert header.pop("__metadata__") == {"format": "pt"}
    assert sorted(header, key=lambda name: header[name]["data_offsets"]) == ["c", "d", "b", "a"]


def test_the_index_of_the_source_is_not_copied(reshard, llama):
    llama.save_pretrained("sharded", max_shard_size="8KB")
    reshard("convert", "sharded", "out")
    assert names_in("out") == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize("name", ["model.safetensors", "notes.txt"])
def test_a_folder_that_is_not_empty_is_refused(reshard, llama, name):
    Path("out").mkdir()
    Path("out", name).write_text("earlier")
    reshard.refuses("convert", "in", "out", *TO_HF, *SMALL_SHARDS, saying=["--force"])


@pytest.mark.parametrize(("earlier_size", "size"), [("1GB", "8KB"), ("8KB", "1GB"), ("4KB", "8KB")])
def test_force_leaves_no_earlier_weights_to_win_over_the_new(reshard, llama, earlier_size, size):
    tiny_llama(tied=False).save_pretrained("out", max_shard_size=earlier_size)
    Path("out/notes.txt").write_text("mine")
    reshard("convert", "in", "out", *TO_HF, "--max-shard-size", size, "--force")
    assert_same_tensors(read_tensors("out"), llama.state_dict())
    assert_same_tensors(load_model("out").state_dict(), llama.state_dict())
    assert Path("out/notes.txt").read_text() == "mine"


def test_force_leaves_no_earlier_adapter_for_transformers_to_apply(reshard, llama):
    lora = LoraConfig(r=2, target_modules=["q_proj"])
    get_peft_model(tiny_llama(tied=False), lora).save_pretrained("out")
    reshard("convert", "in", "out", *TO_HF, "--force")
    assert not list(Path("out").glob("adapter_*"))


def test_force_does_not_overwrite_the_source(reshard, llama):
    llama.save_pretrained("model")
    reshard.refuses("convert", "model", "model", "--dtype", "bf16", "--force", saying=["model"])


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.module."]
)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_wrappers_are_removed_from_the_names(reshard, prefix, tied):
    model = tiny_llama(tied)
    wrapped = {
        prefix + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): tensor
        for name, tensor in model.state_dict().items()
    }
    save_checkpoint("in", wrapped, model.config)
    reshard("convert", "in", "out", *TO_HF)
    assert_same_tensors(load_model("out").state_dict(), model.state_dict())


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod."])
def test_names_that_collide_without_their_wrappers_are_refused(reshard, prefix):
    weights = {"a.weight": torch.ones(2)} | prefixed(prefix, {"a.weight": torch.zeros(2)})
    save_checkpoint("in", weights)
    reshard.refuses("convert", "in", "out", *TO_HF, saying=[f"{prefix}a.weight"])


def test_a_cast_model_loads_in_its_new_dtype(reshard, llama):
    reshard("convert", "in", "out", *TO_HF, "--dtype", "bf16")
    assert_same_tensors(load_model("out").state_dict(), llama.bfloat16().state_dict())
    changed = {
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
        "architectures": ["LlamaForCausalLM"],
    }
    assert read_json("out/config.json") == read_json("in/config.json") | changed


def test_a_config_that_disagrees_with_the_weights_is_corrected(reshard):
    model = tiny_llama(tied=False)
    save_checkpoint("in", model.bfloat16().state_dict(), model.config)
    assert read_json("in/config.json")["dtype"] == "float32"
    reshard("convert", "in", "out", *TO_HF)
    assert load_model("out").dtype == torch.bfloat16


def test_a_cast_reaches_nested_configs_and_keeps_what_it_does_not_know(reshard):
    def config(**dtype):
        return {
            "model_type": "custom",
            "architectures": ["Custom"],
            "text_config": {"rope_theta": 1e6, "eps": 1e-05, **dtype},
            "thinker_config": {"audio_config": {"name": "naïve 名", **dtype}},
            "limits": [0.0, float("inf"), 2**62, None],
            **dtype,
        }

    save_checkpoint("in", {"a.weight": torch.ones(2)}, config(torch_dtype="float32"))
    reshard("convert", "in", "out", *TO_HF, "--dtype", "fp16")
    # As text, so that 1000000.0 differs from 1000000.
    got, want = read_json("out/config.json"), config(dtype="float16", torch_dtype="float16")
    assert json.dumps(got, sort_keys=True) == json.dumps(want, sort_keys=True)


def test_a_rewritten_config_keeps_integers_of_any_size(reshard):
    save_checkpoint("in", {"a.weight": torch.ones(2)}, {"model_max_length": 10**30})
    reshard("convert", "in", "out", *TO_HF, "--dtype", "fp16")
    assert read_json("out/config.json")["model_max_length"] == 10**30


def test_the_class_name_that_fsdp2_makes_up_is_undone(reshard):
    config = {"model_type": "llama", "architectures": ["FSDPLlamaForCausalLM"]}
    save_checkpoint("in", tiny_llama(tied=False).state_dict(), config)
    reshard("convert", "in", "out", *TO_HF)
    assert read_json("out/config.json")["architectures"] == ["LlamaForCausalLM"]
