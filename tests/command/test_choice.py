"""An option is obeyed or refused, an ordinary file is read, and a hint works if followed."""

import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checks import assert_same_tensors, read_tensors
from command.inputs import HF_SHARDS, SHARDED, TRAINER, random_weights, save_dcp

ONE_OF_EACH_FORMAT = [
    "torch/plain",
    HF_SHARDS,
    SHARDED,
    "fsdp/dcp-titan-w2",
    "deepspeed/zero1-dp2-fp32",
    "deepspeed/zero3-dp2-fp32",
    "megatron/torch_tp1_llama",
    "megatron/dist_tp2_adam",
    "megatron/meta_llama2_mp2",
    "megatron/ms_gpt3_tp2",
]


@pytest.mark.parametrize("case", ONE_OF_EACH_FORMAT)
def test_no_format_ignores_an_option_for_reading(reshard, cases, case):
    path = cases.folder / case / cases.description(case)["path"]
    Path("shapes.json").write_text('{"": [["a", [1]]]}')
    job = ("merge", path, "out")
    reshard.refuses(*job, "--key", "absent", saying=["absent"])
    reshard.refuses(*job, "--shapes", "shapes.json", saying=["--shapes"])
    reshard.refuses(*job, "--source-ranks", 99, saying=["--source-ranks"])


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("deepspeed/zero1-dp2-fp32", "mp_rank_00_model_states.pt"),
        ("megatron/ms_gpt3_tp1", "mp_rank_00_model_states.pt"),
    ],
)
def test_key_picks_a_subtree_of_the_one_model_file(reshard, cases, case, name):
    file = next(cases.copy(case, "in").rglob(name))
    tree = torch.load(file, weights_only=False)
    if not tree.keys() & {"module", "model"}:
        tree = {"module": tree}
    torch.save(tree | {"averaged": random_weights()}, file)
    assert_same_tensors(reshard.merged("in", "--key", "averaged"), random_weights())


def test_the_numbered_files_of_torchtune_are_one_model(reshard):
    Path("in").mkdir()
    for number, (name, tensor) in enumerate(random_weights().items(), start=1):
        torch.save({name: tensor}, f"in/hf_model_{number:04}_2.pt")
    assert_same_tensors(reshard.merged("in"), random_weights())


def test_tensors_among_lightnings_hyperparameters_are_no_weights(reshard):
    tree = {"pytorch-lightning_version": "2.4.0", "state_dict": random_weights()}
    torch.save(tree | {"hyper_parameters": {"backbone": torch.nn.Linear(2, 2)}}, "in.ckpt")
    assert_same_tensors(reshard.merged("in.ckpt"), random_weights())


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_a_bare_tensor_is_read(reshard, protocol, is_zip):
    tensor = torch.randn(2, 5)
    torch.save(tensor, "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_same_tensors(reshard.merged("in.pt"), {"tensor": tensor})


def test_a_stale_index_is_named_and_can_be_moved_away(reshard, cases):
    index = cases.copy(HF_SHARDS, "in") / "model.safetensors.index.json"
    index.write_text(re.sub(r"-of-\d+", "-of-00077", index.read_text()))
    reshard.refuses("merge", "in", "out", saying=["index of another save", "move the index"])
    index.unlink()
    assert_same_tensors(reshard.merged("in"), cases.expected(HF_SHARDS))


@pytest.mark.parametrize("job", ["merge", "convert", "merge-weights"])
def test_a_url_is_refused_without_showing_its_secrets(reshard, cases, job):
    url = "store://user:secret@bucket/run"
    for paths in ((cases.input(SHARDED), url), (url, "out")):
        assert "secret" not in reshard.refuses(job, *paths, saying=["store://", "URL"])


def storages_of(file):
    with zipfile.ZipFile(file) as archive:
        return [archive.read(name) for name in archive.namelist() if "/data/" in name]


def test_a_deepspeed_config_tells_what_the_job_needs(reshard, cases):
    zero = {"stage": 2, "round_robin_gradients": True}
    Path("job.json").write_text(json.dumps({"zero_optimization": zero, "bf16": {"enabled": True}}))
    job = ("convert", cases.input(TRAINER), "--to", "deepspeed", "--dp", 3)
    reshard(*job, "by-config", "--like", "job.json")
    reshard(*job, "by-options", "--zero-stage", 2, "--round-robin", "--dtype", "bf16")
    for file in Path("by-options").rglob("*_optim_states.pt"):
        assert storages_of(file) == storages_of(Path("by-config", *file.parts[1:]))
    assert {tensor.dtype for tensor in reshard.merged("by-config").values()} == {torch.bfloat16}


class Packed(torch.Tensor):
    """Pickles as torchao's quantized weights and 8-bit moments do."""

    @staticmethod
    def __new__(cls, like):
        packed = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)
        packed.codes, packed.scale = like.to(torch.int8), like.abs().max()
        return packed

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return args[0]


def adam_state(weights, moments_of):
    state = {
        n: {"step": torch.tensor(1.0), **moments_of(w)} for n, w in enumerate(weights.values())
    }
    group = {"lr": 0.1, "params": list(state), "param_names": list(weights)}
    return {"state": state, "param_groups": [group]}


def torchao_adam(_cases):
    weights = random_weights()
    optimizer = adam_state(weights, lambda w: {"exp_avg": Packed(w), "exp_avg_sq": Packed(w)})
    torch.save({"model": weights, "optimizer": optimizer}, "in")


def bitsandbytes_adam(_cases):
    def moments_of(weight):
        return {"state1": weight.byte(), "qmap1": torch.rand(256), "absmax1": torch.rand(1)}

    weights = random_weights()
    torch.save({"model": weights, "optimizer": adam_state(weights, moments_of)}, "in")


def packed_weights(_cases):
    weights = random_weights() | {"it's [1].weight": torch.ones(2, 2)}
    torch.save({n: Packed(w) if w.ndim == 2 else w for n, w in weights.items()}, "in")


def packed_extra(_cases):
    torch.save({"model": random_weights(), "rng_state": Packed(torch.ones(3))}, "in")


def two_models(_cases):
    torch.save({"model": random_weights(), "ema": random_weights(1)}, "in")


def two_steps(_cases):
    for step in (1, 2):
        save_dcp(random_weights(step), f"in/my step-{step}")


def wide_weights(_cases):
    save_file(random_weights() | {"wide[0].weight": torch.full((2, 2), 1e6)}, "in")


def some_shards(cases):
    for file in cases.copy("fsdp/dcp-hf-safetensors-w3", "in").glob("shard-00003-*"):
        file.unlink()


def copy_of(case):
    def copy(cases):
        shutil.copytree(cases.input(case), "in")

    copy.__name__ = case
    return copy


# An option with the value that a hint gives it, if any: a quoted word, a number or a known name.
OPTION = re.compile(
    r"--[a-z-]+(?: (?:(?:'[^']*'|\\')+\S*|\d+|model|optimizer|local|latest|first)(?!\w))?"
)


def options_in(error):
    """The first way out that an error offers: the first of its listed choices, or of its hint."""
    if error["details"] and error["details"][0].startswith("--"):
        return shlex.split(error["details"][0])[:2]
    if error["hint"].startswith("leave it out with "):
        return shlex.split(error["hint"].removeprefix("leave it out with "))
    return shlex.split(OPTION.search(error["hint"]).group())


@pytest.mark.parametrize(
    ("make", "job"),
    [
        (torchao_adam, "convert --to dcp"),
        (torchao_adam, "convert --to fsdp-full"),
        (torchao_adam, "convert --to deepspeed --zero-stage 3"),
        (torchao_adam, "merge --part optimizer"),
        (bitsandbytes_adam, "convert --to deepspeed --zero-stage 3"),
        (packed_weights, "merge"),
        (packed_weights, "convert --to hf"),
        (packed_weights, "convert --to dcp"),
        (packed_extra, "convert --to dcp"),
        (two_models, "merge"),
        (two_steps, "merge"),
        (wide_weights, "merge --dtype fp16"),
        (some_shards, "merge"),
        (copy_of("deepspeed/stage0-dp2-fp32"), "convert --to fsdp"),
        (copy_of(TRAINER), "convert --to deepspeed --dp 2"),
        (copy_of(HF_SHARDS), "convert --to megatron"),
        (copy_of("megatron/torch_tp2_gpt2_adam"), "convert --to modelscope"),
        (copy_of("megatron/torch_tp2_gpt2_adam"), "convert --dtype fp16"),
        (copy_of("megatron/bad_torch_replicas_differ"), "merge"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_following_the_hints_leads_to_a_result(reshard, cases, make, job):
    make(cases)
    words = [*job.split(), "in", "out", "--json"]
    followed = []
    while (result := reshard.run(*words, *followed)).returncode != 0:
        advice = options_in(json.loads(result.stdout)["error"])
        assert advice[0] not in followed, result.stderr
        followed += advice
    assert followed, "the job needed no hint"
    reshard("verify", "out")


def test_a_hint_excludes_no_more_than_it_must(reshard, cases):
    packed_weights(cases)
    error = json.loads(reshard.run("merge", "in", "out", "--json").stdout)["error"]
    reshard("merge", "in", "out", *options_in(error))
    biases = {name: tensor for name, tensor in random_weights().items() if tensor.ndim == 1}
    assert_same_tensors(read_tensors("out"), biases)


def test_a_terminal_gets_a_short_list_and_json_the_whole(reshard):
    names = [f"layer{number}.weight" for number in range(40)]
    save_file({name: torch.ones(1) for name in [*names, "kept"]}, "in.safetensors")
    result = reshard("merge", "in.safetensors", "out", "--exclude", "layer*", "--json")
    assert sum(name in result.stderr for name in names) < 12
    assert all(name in result.stdout for name in names)
    assert " more" not in result.stdout
