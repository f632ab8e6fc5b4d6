"""What newer releases of Megatron and Megatron-Bridge save beside the tensors, and need again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from checks import assert_same_tensors, read_tensors
from model_parallel.megatron_runs import args_in, edit_ranks, rank_files, read_rank, set_args

OLD, NEW = "megatron/torch_tp2_dp2_distopt", "megatron/torch021_tp2_distopt"
LLAMA, WITHOUT_ARGS = "megatron/torch_tp1_llama", "megatron/dist021_tp2_without_args"
OLD_KEY, NEW_KEY = (torch.bfloat16, torch.float32), "param_torch:bfloat16"


@pytest.mark.parametrize(
    ("source", "job", "key"),
    [(OLD, None, OLD_KEY), (NEW, None, NEW_KEY), (OLD, NEW, NEW_KEY), (NEW, OLD, OLD_KEY)],
)
def test_buffers_have_the_keys_of_the_source_or_of_the_new_job(reshard, cases, source, job, key):
    like = ["--like", cases.input(job)] if job else []
    reshard("convert", cases.input(source), "out", "--tp", 1, *like)
    (file,) = rank_files("out", "distrib_optim.pt")
    assert list(read_rank(file)[0]) == [key]


@pytest.mark.parametrize("name", [NEW, "megatron/dist021_pp2_optim_buckets", WITHOUT_ARGS])
def test_the_count_of_samples_goes_where_each_release_looks(reshard, cases, name):
    result = reshard("convert", cases.input(name), "out", "--to", "megatron", "--tp", 1, "--pp", 1)
    assert torch.load("out/iter_0000002/train_state.pt")["consumed_train_samples"] == 8
    assert args_in("out").consumed_train_samples == 8
    assert "left out run_config.yaml" in result.stderr
    assert "other weights" not in result.stderr


def test_a_save_of_the_new_job_gives_the_names_of_its_layers(reshard, cases):
    command = ["convert", cases.input("megatron/te_tp2_pp2_qwen2"), "out"]
    command += ["--like", cases.input(LLAMA)]
    reshard.refuses(*command, "--names", "te", saying=["--names", "--like"])
    reshard(*command)
    assert "decoder.layers.0.input_layernorm.weight" in reshard.merged("out")


def test_args_from_run_config_have_what_megatron_compares(reshard, cases):
    set_args(cases.copy(NEW, "job"), add_position_embedding=False)
    reshard("convert", cases.input(WITHOUT_ARGS), "out", "--to", "megatron", "--like", "job")
    want = {
        "add_position_embedding": False,
        "make_vocab_size_divisible_by": 8,
        "padded_vocab_size": 64,
        "tokenizer_type": "NullTokenizer",
        "vocab_size": 50,
    }
    assert {key: getattr(args_in("out"), key) for key in want} == want


def test_counters_of_another_step_are_refused(reshard, cases):
    file = cases.copy(NEW, "run") / "iter_0000002/train_state.pt"
    torch.save(torch.load(file) | {"step": torch.tensor(1)}, file)
    reshard.refuses("convert", "run", "out", saying=["train_state.pt", "step 1"])
    assert "train_state.pt" in reshard("convert", "run", "out", "--no-optimizer").stderr
    assert not list(Path("out").rglob("train_state.pt"))


def test_an_earlier_runs_files_do_not_overrule_the_output(reshard, cases):
    cases.copy(NEW, "out")
    reshard("convert", cases.input(OLD), "out", "--force")
    assert not [*Path("out").rglob("*train_state.pt"), *Path("out").rglob("run_config.yaml")]


def test_the_tokenizer_that_megatron_saved_is_exported(reshard, cases):
    folder = cases.copy(WITHOUT_ARGS, "run") / "iter_0000002/tokenizer"
    (folder / "tokenizer.json").write_text("{}")
    reshard("convert", "run", "out", "--to", "hf")
    assert Path("out/tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("to", "file"),
    [("megatron", "mp_rank_00/model_optim_rng.pt"), ("megatron-dist", "common.pt")],
)
def test_a_release_has_an_iteration(reshard, cases, to, file):
    reshard("convert", cases.hf(LLAMA), "out", "--to", to, "--names", "local")
    assert read_rank(Path("out/release", file))["iteration"] == 0


@pytest.mark.parametrize(
    "setting",
    [
        {"attn_logit_softcapping": 5.0},
        {"activation_func_tanh_clamp_scale": 4.0},
        {"softmax_scale": 1.0},
        {"mup_output_mult": 0.5},
        {"moe_shortcut_connection": True},
        {"moe_router_load_balancing_type": ["aux_loss", "sinkhorn"]},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_changes_what_weights_compute_stops_an_export(reshard, cases, setting):
    set_args(cases.copy(LLAMA, "run"), **setting)
    reshard.refuses("convert", "run", "out", "--to", "hf", saying=list(setting))
    reshard("convert", "run", "out", "--tp", 2)


def rope_factor_in(folder):
    return json.loads(Path(folder, "config.json").read_text())["rope_scaling"]["factor"]


def test_a_rope_factor_that_reached_the_model_is_exported(reshard, cases):
    moved = reshard("convert", cases.input(NEW), "older", "--like", cases.input(OLD))
    assert "factor of 32" in moved.stderr
    reshard("convert", cases.input(NEW), "first", "--to", "hf")
    reshard("convert", "older", "second", "--to", "hf")
    reshard("convert", "first", "imported", "--to", "megatron", "--names", "local")
    reshard("convert", "imported", "third", "--to", "hf")
    assert [rope_factor_in(one) for one in ("first", "second", "third")] == [32] * 3


def test_a_rope_factor_that_the_release_ignores_is_not_exported(reshard, cases):
    set_args(cases.copy(LLAMA, "run"), use_rope_scaling=True, rope_scaling_factor=8.0)
    reshard("convert", "run", "base", "--to", "hf")
    config = json.loads(Path("base/config.json").read_text())
    config["rope_scaling"]["factor"] = 32
    Path("run/config.json").write_text(json.dumps(config))
    set_args("run", rope_scaling_factor=32.0)
    assert "factor of 8" in reshard("convert", "run", "newer", "--like", cases.input(NEW)).stderr
    for run in ("run", "newer"):
        reshard.refuses("convert", run, "out", "--to", "hf", saying=["rope_scaling_factor is 32"])
    reshard("convert", "run", "out", "--to", "hf", "--like", "base")
    assert rope_factor_in("out") == 8


def as_bridge_saves(run, **changes):
    """Bridge has all of the model's fields in one mapping."""
    file = Path(run, "iter_0000002/run_config.yaml")
    config = yaml.safe_load(file.read_text())
    config["model"] |= config["model"].pop("transformer")
    config["model"]["_target_"] = "megatron.bridge.models.gpt_provider.GPTModelProvider"
    config["model"] |= changes
    file.write_text(yaml.safe_dump(config))
    return file


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_run_config_describes_a_model_without_args(reshard, cases, encoding, newline):
    file = as_bridge_saves(cases.copy(WITHOUT_ARGS, "run"))
    file.write_text(file.read_text(), encoding=encoding, newline=newline)
    reshard("convert", "run", "out", "--to", "hf")
    assert_same_tensors(read_tensors("out"), read_tensors(cases.hf(WITHOUT_ARGS)))
    assert json.loads(Path("out/config.json").read_text())["rope_theta"] == 500000


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"rotary_interleaved": True}, "rotary_interleaved"),
        ({"rotary_base": 10000}, "another model"),
        ({"rope_scaling": True}, "another model"),
        ({"activation_func": {"_target_": "torch.nn.functional.gelu"}}, "activation_func"),
        ({"_target_": "megatron.bridge.models.gemma.Provider"}, "gemma"),
    ],
)
def test_a_base_model_does_not_overrule_run_config(reshard, cases, change, word):
    as_bridge_saves(cases.copy(WITHOUT_ARGS, "run"), **change)
    like = ["--like", cases.hf(WITHOUT_ARGS)]
    reshard.refuses("convert", "run", "out", "--to", "hf", *like, saying=[word])


def test_nemos_description_counts_even_if_it_leaves_out_the_defaults(reshard, cases):
    saved = cases.copy(WITHOUT_ARGS, "saved") / "iter_0000002"
    (saved / "run_config.yaml").unlink()
    Path("run/context").mkdir(parents=True)
    shutil.move(saved, "run/weights")
    sizes = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "kv_channels": 4}
    command = ["convert", "run", "out", "--to", "hf", "--like", cases.hf(WITHOUT_ARGS)]

    def describe(**fields):
        model = {"_target_": "nemo.collections.llm.gpt.model.llama.LlamaModel"}
        model["config"] = sizes | {"num_query_groups": 2} | fields
        Path("run/context/model.yaml").write_text(yaml.safe_dump(model))

    describe(rotary_interleaved=True)
    reshard.refuses(*command, saying=["rotary_interleaved"])
    describe()
    reshard(*command)
    assert_same_tensors(read_tensors("out"), read_tensors(cases.hf(WITHOUT_ARGS)))


@pytest.mark.parametrize("text", ["model: [1", "just words", ""])
def test_a_broken_run_config_is_named(reshard, cases, text):
    (cases.copy(WITHOUT_ARGS, "run") / "iter_0000002/run_config.yaml").write_text(text)
    reshard.refuses("convert", "run", "out", saying=["run_config.yaml"])


def add_to_optimizer(state, value):
    state["optimizer"]["novel"] = value


def add_to_group(state, value):
    state["optimizer"]["optimizer"]["param_groups"][0]["novel"] = value


def add_to_buffers(state, value):
    state["novel"] = value


def add_to_buffer(state, value):
    state[0][NEW_KEY]["novel"] = value


@pytest.mark.parametrize(
    ("add", "file"),
    [
        (add_to_optimizer, "model_optim_rng.pt"),
        (add_to_group, "model_optim_rng.pt"),
        (add_to_buffers, "distrib_optim.pt"),
        (add_to_buffer, "distrib_optim.pt"),
    ],
)
def test_an_unknown_key_of_the_optimizer_goes_only_to_the_same_layout(reshard, cases, add, file):
    edit_ranks(cases.copy(NEW, "run"), lambda state: add(state, [0, 64]), file)
    for change in (["--tp", 1], ["--to", "dcp"], ["--vocab-multiple", 64], ["--exclude", "out*"]):
        reshard.refuses("convert", "run", "out", *change, saying=["novel", file, "--no-optimizer"])
    reshard.refuses("merge", "run", "out", "--part", "master", saying=["novel"])
    reshard("convert", "run", "weights", "--tp", 1, "--no-optimizer")
    reshard("convert", "run", "same")
    for source, copy in zip(rank_files("run", file), rank_files("same", file), strict=True):
        source, copy = (read_rank(one) for one in (source, copy))
        assert repr(copy.get("optimizer", copy)) == repr(source.get("optimizer", source))


def test_an_unknown_key_that_is_switched_off_is_left_out_with_a_note(reshard, cases):
    edit_ranks(cases.copy(NEW, "run"), lambda state: add_to_optimizer(state, False))
    assert "novel" in reshard("convert", "run", "out", "--tp", 1).stderr


@pytest.mark.parametrize("part", ["optimizer", "content_metadata"])
def test_an_unknown_key_in_torch_dist_is_refused(reshard, cases, part):
    reshard("convert", cases.input(NEW), "run", "--to", "megatron-dist")
    file = "run/iter_0000002/common.pt"
    state = read_rank(file)
    state[part]["novel"] = "interleaved"
    torch.save(state, file)
    reshard.refuses("convert", "run", "out", "--tp", 1, saying=["novel", "--no-optimizer"])


def test_a_run_config_may_have_aliases(reshard, cases):
    shared = [0]
    for _ in range(10):
        shared = [shared, shared]
    as_bridge_saves(cases.copy(WITHOUT_ARGS, "run"), recompute_modules=shared)
    for to in ("megatron", "megatron-dist", "dcp", "hf"):
        reshard.limited(f"-v {1 << 20}")("convert", "run", to, "--to", to)
