"""`reshard average`, against sums in float64."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import reshard as package
from arithmetic.models import EXPERTS, adapted, build
from checks import assert_same_tensors, read_tensors
from convert.folders import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def mean_of(models, weights, dtype=torch.float32):
    states = [model.state_dict() for model in models]
    shares = [weight / sum(weights) for weight in weights]
    return {
        name: sum(s * state[name].double() for s, state in zip(shares, states, strict=True))
        .float()
        .to(dtype)
        for name in states[0]
    }


def save_tensors(folder, **tensors):
    Path(folder).mkdir()
    save_file(tensors, f"{folder}/model.safetensors")


@pytest.mark.parametrize("order", ["abc", "bca", "cab"])
@pytest.mark.parametrize(
    ("model_type", "settings"), [("llama", {"tie_word_embeddings": True}), ("qwen3_moe", EXPERTS)]
)
def test_checkpoints_of_any_layouts_are_averaged(reshard, order, model_type, settings):
    models = {name: build(model_type, seed, **settings) for seed, name in enumerate("abc")}
    models["a"].save_pretrained("a", max_shard_size="30KB")
    wrapped = {f"_orig_mod.{name}": tensor for name, tensor in models["b"].state_dict().items()}
    dcp.save({"model": wrapped}, checkpoint_id="b")
    models["c"].save_pretrained("c-hf")
    reshard("convert", "c-hf", "c", "--to", "megatron", "--tp", 2, "--names", "local")
    reshard("average", *order, "out", "--weights", "1,1,2", "--to", "hf", "--verify")
    expected = mean_of([models[name] for name in order], [1, 1, 2])
    assert_same_tensors(load_model("out").state_dict(), expected)


@pytest.mark.parametrize("second", [("--tp", 1, "--names", "local"), ("--tp", 2, "--names", "te")])
def test_megatron_runs_of_any_degrees_stay_megatron_runs(reshard, second):
    models = [build(seed=seed) for seed in range(2)]
    for name, model, layout in zip(
        "ab", models, [("--tp", 2, "--names", "local"), second], strict=True
    ):
        model.save_pretrained(f"{name}-hf")
        reshard("convert", f"{name}-hf", name, "--to", "megatron", *layout)
    reshard("average", "a", "b", "out", "--names", "local", "--verify")
    reshard("convert", "out", "back", "--to", "hf")
    assert_same_tensors(load_model("back").state_dict(), mean_of(models, [1, 1]))


def test_a_head_is_tied_only_if_it_is_in_all(reshard):
    models = [build(seed=0, tie_word_embeddings=True), build(seed=1)]
    models[0].save_pretrained("[a]")
    models[1].save_pretrained("b")
    reshard("average", "[a]", "b", "out")
    assert_same_tensors(load_model("out").state_dict(), mean_of(models, [1, 1]))


def test_the_mean_is_rounded_once_and_has_no_optimizer(reshard):
    models = [build(seed=seed).bfloat16() for seed in range(3)]
    for name, model in zip("abc", models, strict=True):
        optimizer = torch.optim.AdamW(model.parameters())
        dcp.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=name
        )
    for dtype in (None, torch.float16, torch.float32):
        package.average(["a", "b", "c"], "out", weights=[1, 2, 0.5], dtype=dtype, force=True)
        expected = mean_of(models, [1, 2, 0.5], dtype or torch.bfloat16)
        assert_same_tensors(reshard.merged("out"), expected)
    reshard.refuses("merge", "out", "state", "--part", "optimizer", saying=["no optimizer"])


def test_integers_must_agree_unless_they_count(reshard):
    precise = torch.tensor([1 + 2**-40], dtype=torch.float64)
    for name, count, ids in [("a", 1, [0, 1]), ("b", 7, [0, 1]), ("c", 9, [1, 0])]:
        save_tensors(
            name, weight=precise, num_batches_tracked=torch.tensor(count), ids=torch.tensor(ids)
        )
    reshard("average", "a", "b", "out")
    assert_same_tensors(read_tensors("out"), read_tensors("b"))
    reshard.refuses("average", "a", "c", "bad", saying=["'ids' differs", "--exclude"])
    reshard("average", "a", "c", "rest", "--exclude", "ids")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"intermediate_size": 40}, ["mlp.down_proj", "[32, 40]"]),
        ({"num_hidden_layers": 1}, ["layers.1", "missing"]),
        ({"num_attention_heads": 2, "num_key_value_heads": 1}, ["num_attention_heads"]),
    ],
)
def test_different_models_are_refused(reshard, settings, words):
    build().save_pretrained("a")
    build(**settings).save_pretrained("b")
    reshard.refuses("average", "a", "b", "out", saying=words)


def test_adapters_of_different_scales_are_refused(reshard):
    for name, alpha in [("a", 4), ("b", 8)]:
        adapted(build(), target_modules=["q_proj"], lora_alpha=alpha).save_pretrained(name)
    reshard.refuses("average", "a", "b", "out", saying=["lora_alpha"])


def test_bad_arguments_are_refused(reshard):
    for name in "ab":
        save_tensors(name, weight=torch.ones(2))
    for weights in ["1", "1,2,3", "0,0", "2,-1", "1,nan", "1,inf", "1,x"]:
        reshard.refuses("average", "a", "b", "out", f"--weights={weights}", saying=["--weights"])
    reshard.refuses("average", "a", "b", saying=["OUT"])
    reshard.refuses("average", "a", "b", "b", "--force", saying=["b/model.safetensors"])
    with pytest.raises(package.UsageError, match="two checkpoints"):
        package.average(["a"], "out")
    with pytest.raises(TypeError, match="list"):
        package.average("a", "out")
