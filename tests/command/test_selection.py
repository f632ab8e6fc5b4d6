"""Which tensors are written, and under what names."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checks import assert_same_tensors, read_tensors, without_steps
from command.inputs import SHARDED, flip_bit_of, prefixed, random_weights, save_dcp, zero_items
from recipes.answers import live_slots
from recipes.training import trained_net

WEIGHTS = random_weights()
OTHER_WEIGHTS = random_weights(seed=1)
in_both_containers = pytest.mark.parametrize("save", [torch.save, save_dcp], ids=["torch", "dcp"])


@pytest.mark.parametrize(
    ("args", "names"),
    [
        ("--include head.*", "head.weight head.bias"),
        ("--include head.bias --include *.0.weight", "head.bias encoder.0.weight"),
        ("--exclude encoder.*", "head.weight head.bias"),
        ("--include encoder.* --exclude *.bias", "encoder.0.weight encoder.1.weight"),
        ("--include encoder.[1-9].????", "encoder.1.bias"),
    ],
)
def test_globs_choose_the_tensors(reshard, args, names):
    torch.save(WEIGHTS, "in.pt")
    want = {name: WEIGHTS[name] for name in names.split()}
    assert_same_tensors(reshard.merged("in.pt", *args.split()), want)


def test_globs_that_leave_nothing_are_refused_with_the_names(reshard):
    torch.save(WEIGHTS, "in.pt")
    reshard.refuses("merge", "in.pt", "out", "--include", "x*", saying=["encoder.0.weight"])


@pytest.mark.parametrize("option", ["--exclude", "--strip-prefix"])
def test_an_option_that_matches_nothing_gets_a_warning(reshard, option):
    torch.save(WEIGHTS, "in.pt")
    result = reshard("merge", "in.pt", "out", option, "decoder", "--quiet")
    assert f"warning: {option} 'decoder'" in result.stderr


def test_excluding_an_unreadable_tensor_frees_the_others(reshard):
    torch.save(WEIGHTS | {"odd.weight": torch.empty(2, device="meta")}, "in.pt")
    assert_same_tensors(reshard.merged("in.pt", "--exclude", "odd.*"), WEIGHTS)


@pytest.mark.parametrize("prefix", ["module.", "module"])
def test_a_prefix_is_stripped_only_as_a_whole_first_word(reshard, prefix):
    others = {"modules.0.weight": torch.randn(2), "a.module.weight": torch.randn(2)}
    torch.save(prefixed("module.", WEIGHTS) | others, "in.pt")
    assert_same_tensors(reshard.merged("in.pt", "--strip-prefix", prefix), WEIGHTS | others)


def test_wrappers_are_removed_anywhere_in_a_name_unless_kept(reshard):
    names = {
        "_orig_mod.a.weight": "a.weight",
        "b._checkpoint_wrapped_module._orig_mod.weight": "b.weight",
        "_fsdp_wrapped_module.c._fsdp_wrapped_module.bias": "c.bias",
        "my_orig_mod.weight": "my_orig_mod.weight",
    }
    saved = {name: torch.randn(2) for name in names}
    torch.save(saved, "in.pt")
    assert_same_tensors(reshard.merged("in.pt"), {names[name]: saved[name] for name in saved})
    assert_same_tensors(reshard.merged("in.pt", "--keep-wrappers"), saved)


@pytest.mark.parametrize(
    ("prefix", "args"), [("_orig_mod.", []), ("ema.", ["--strip-prefix", "ema."])]
)
def test_names_that_would_collide_are_refused(reshard, prefix, args):
    torch.save({"a.weight": torch.randn(2), f"{prefix}a.weight": torch.randn(2)}, "in.pt")
    reshard.refuses("merge", "in.pt", "out", *args, saying=["'a.weight'", f"'{prefix}a.weight'"])


def test_a_nested_key_never_silently_replaces_a_dotted_one(reshard):
    tree = {"a.weight": torch.randn(2), "a": {"weight": torch.randn(2)}}
    torch.save({"model": tree}, "in.pt")
    reshard.refuses("merge", "in.pt", "out", saying=["a.weight"])


@in_both_containers
@pytest.mark.parametrize("key", ["model", "state_dict", "module", "model_state_dict", "anything"])
def test_weights_are_found_under_a_key_beside_bookkeeping(reshard, save, key):
    bookkeeping = {"epoch": 3, "loss": torch.tensor(0.5), "rng": torch.get_rng_state()}
    save({**bookkeeping, key: WEIGHTS}, "in")
    assert_same_tensors(reshard.merged("in"), WEIGHTS)


@in_both_containers
def test_a_name_that_starts_with_model_keeps_it(reshard, save):
    save(prefixed("model.", WEIGHTS), "in")
    assert_same_tensors(reshard.merged("in"), prefixed("model.", WEIGHTS))


@in_both_containers
@pytest.mark.parametrize(("first", "second"), [("model", "ema"), ("generator", "discriminator")])
def test_two_models_in_a_tree_need_a_key(reshard, save, first, second):
    save({first: WEIGHTS, second: OTHER_WEIGHTS}, "in")
    reshard.refuses("merge", "in", "out", saying=[f"--key {first}", f"--key {second}"])
    assert_same_tensors(reshard.merged("in", "--key", second), OTHER_WEIGHTS)
    both = prefixed(f"{first}.", WEIGHTS) | prefixed(f"{second}.", OTHER_WEIGHTS)
    assert_same_tensors(reshard.merged("in", "--key", "."), both)


@in_both_containers
def test_a_key_can_lie_deep_and_a_wrong_one_gets_a_list(reshard, save):
    save({"app": {"teacher": WEIGHTS, "student": OTHER_WEIGHTS}}, "in")
    assert_same_tensors(reshard.merged("in", "--key", "app.student"), OTHER_WEIGHTS)
    reshard.refuses("merge", "in", "out", "--key", "pupil", saying=["pupil", "--key app"])


def test_what_is_left_out_of_a_tree_is_named(reshard):
    model, optimizer = trained_net()
    tree = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "best_loss": 0.1}
    torch.save(tree, "in.pt")
    notes = reshard("merge", "in.pt", "out").stderr
    assert [word for word in ("left out", "optimizer", "best_loss") if word not in notes] == []


def test_a_plain_optimizer_state_gets_the_names_of_its_parameters(reshard):
    model, optimizer = trained_net()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "in.pt")
    got = reshard.merged("in.pt", "--part", "optimizer", "--optimizer-order", "model")
    assert_same_tensors(without_steps(got), live_slots(model, optimizer))


def test_optimizer_state_keeps_its_positions_when_groups_hide_the_order(reshard):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    groups = [{"params": layer.parameters()} for layer in (model[1], model[0])]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    model(torch.randn(4)).sum().backward()
    optimizer.step()
    state = optimizer.state_dict()
    torch.save({"model": model.state_dict(), "optimizer": state}, "in.pt")
    want = {f"state.{i}.momentum_buffer": s["momentum_buffer"] for i, s in state["state"].items()}
    assert_same_tensors(reshard.merged("in.pt", "--part", "optimizer"), want)


def test_asking_for_an_absent_optimizer_is_refused(reshard):
    torch.save(WEIGHTS, "in.pt")
    reshard.refuses("merge", "in.pt", "out", "--part", "optimizer", saying=["no optimizer"])


def test_float32_weights_are_their_own_masters_and_narrow_ones_are_not(reshard, cases):
    got = reshard.merged(cases.input(SHARDED), "--part", "master")
    assert_same_tensors(got, cases.expected(SHARDED))
    narrow = cases.input("fsdp/fsdp2-uneven-bf16-w3")
    reshard.refuses("merge", narrow, "out", "--part", "master", saying=["master", "bfloat16"])


@pytest.mark.parametrize(
    "case",
    ["fsdp/dcp-fsdp2-tp2", "fsdp/dcp-zstd-w2", "fsdp/dcp-titan-w2", "fsdp/fsdp1-local-state-w3"],
)
def test_the_model_merges_though_the_moments_in_a_dcp_are_destroyed(reshard, cases, case):
    (metadata,) = cases.copy(case, "in").rglob(".metadata")
    zero_items(metadata.parent, lambda key: "exp_avg" in key)
    assert_same_tensors(reshard.merged("in"), cases.expected(case))
    reshard.refuses("merge", "in", "out", "--part", "optimizer", saying=[".distcp"])


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        (SHARDED, "optimizer_0/*"),
        ("fsdp/tiny-fsdp1-full", "optimizer.bin"),
        ("fsdp/ranks-dtensor-w3", "optim_*"),
    ],
)
def test_the_model_merges_though_the_optimizer_files_are_emptied(reshard, cases, case, pattern):
    for file in cases.copy(case, "in").glob(pattern):
        file.write_bytes(b"")
    assert_same_tensors(reshard.merged("in"), cases.expected(case))
    reshard.refuses("merge", "in", "out", "--part", "optimizer", saying=["optim"])


def test_the_model_merges_though_a_moment_in_its_file_fails_the_crc(reshard):
    model, optimizer = trained_net()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "in.pt")
    flip_bit_of("in.pt", optimizer.state[model.embed.weight]["exp_avg"])
    assert_same_tensors(reshard.merged("in.pt"), model.state_dict())
    reshard.refuses("merge", "in.pt", "out", "--part", "optimizer", saying=["in.pt", "crc"])


def save_without_head(embedding, architecture, is_tied):
    weights = {embedding: torch.randn(5, 4), "norm.weight": torch.randn(4)}
    Path("in").mkdir()
    save_file(weights, "in/model.safetensors")
    config = {"architectures": [architecture], "tie_word_embeddings": is_tied}
    Path("in/config.json").write_text(json.dumps(config))
    return weights


@pytest.mark.parametrize(
    ("embedding", "architecture"),
    [
        ("model.embed_tokens.weight", "LlamaForCausalLM"),
        ("transformer.wte.weight", "GPT2LMHeadModel"),
        ("transformer.word_embeddings.weight", "BloomForCausalLM"),
    ],
)
def test_a_tied_head_is_a_second_name_of_the_embedding(reshard, embedding, architecture):
    weights = save_without_head(embedding, architecture, is_tied=True)
    assert "lm_head.weight" in reshard("merge", "in", "out").stderr
    assert_same_tensors(read_tensors("out"), weights | {"lm_head.weight": weights[embedding]})


@pytest.mark.parametrize(
    ("architecture", "is_tied"), [("LlamaForCausalLM", False), ("LlamaModel", True)]
)
def test_no_head_is_invented_for_other_models(reshard, architecture, is_tied):
    weights = save_without_head("model.embed_tokens.weight", architecture, is_tied)
    assert_same_tensors(reshard.merged("in"), weights)


def test_a_counter_beside_the_model_is_no_second_model(reshard):
    weights = {"w": torch.ones(3), "step": torch.tensor(1)}
    torch.save({"model": weights, "step": torch.tensor(2)}, "in.pt")
    assert_same_tensors(reshard.merged("in.pt"), weights)


def test_positions_are_not_matched_with_the_sorted_names_of_safetensors(reshard):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, bias=False) for name in "ba"})
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model["a"](model["b"](torch.randn(4))).sum().backward()
    optimizer.step()
    Path("in").mkdir()
    save_file(model.state_dict(), "in/model.safetensors")
    torch.save(optimizer.state_dict(), "in/optimizer.pt")
    got = reshard.merged("in", "--part", "optimizer")
    assert sorted(got) == ["state.0.momentum_buffer", "state.1.momentum_buffer"]


def test_a_training_state_under_a_model_key_gives_only_its_weights(reshard):
    state = {"model": WEIGHTS, "rng": torch.get_rng_state(), "step": torch.tensor(3)}
    torch.save({"model": state}, "in.pt")
    assert_same_tensors(reshard.merged("in.pt"), WEIGHTS)
