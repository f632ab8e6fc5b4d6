"""A selection, or a config.json from another time, must not change what the weights mean."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors, read_tensors
from model_parallel.megatron_runs import args_in, edit_ranks, rank_files, read_rank, set_args

TO_MEGATRON = ("--to", "megatron", "--names", "local")
LLAMA = "megatron/torch_tp2_llama"
EMBEDDING = "model.embed_tokens.weight"


def base(cases, case, to="base", **changes):
    shutil.copytree(cases.folder / case / "expected" / "hf", to)
    config = Path(to, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return to


def vocabulary_of(folder):
    size = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    assert len(read_tensors(folder)[EMBEDDING]) == size
    return size


@pytest.mark.parametrize(
    ("case", "selection"),
    [
        (LLAMA, ("--exclude", "*linear_fc2*")),
        (LLAMA, ("--include", "embedding*")),
        ("megatron/ms_glm_tp2_strided", ("--exclude", "word_embeddings.*")),
        ("megatron/ms_gpt3_tp2", ("--strip-prefix", "language_model.")),
    ],
)
def test_selected_tensors_are_cut_as_in_the_whole_model(reshard, cases, case, selection):
    def last_rank(out, *args):
        reshard("convert", cases.input(case), out, "--tp", 4, *args)
        state = read_rank(max(Path(out).rglob("*.pt")))
        state = state.get("model", state.get("module", state))
        return {k.removeprefix("language_model."): v for k, v in state.items() if v is not None}

    # What is left may not show how it is cut, so the output needs these to be read again.
    rules = reshard("inspect", cases.input(case), "--rules").stdout
    Path("rules.json").write_text(rules.replace('"language_model.', '"*'))
    whole, part = last_rank("whole"), last_rank("part", *selection, "--rules", "rules.json")
    assert_same_tensors(part, {name: whole[name] for name in part})


def test_leaving_out_an_untied_head_does_not_tie_it(reshard, cases):
    reshard("convert", cases.input(LLAMA), "out", "--pp", 2, "--exclude", "output_layer.*")
    assert "output_layer.weight" not in read_rank(rank_files("out")[-1])["model"]


def test_a_base_with_fewer_tokens_cuts_none_off(reshard, cases):
    set_args(cases.copy(LLAMA, "in"), vocab_size=60)
    Path(base(cases, LLAMA), "model.safetensors").unlink()
    args = ("convert", "in", "out", "--to", "hf", "--like", "base")
    reshard.refuses(*args, saying=["60 tokens", "--vocab-size"])
    reshard(*args, "--vocab-size", 60)
    assert vocabulary_of("out") == 60


@pytest.mark.parametrize("text", ["", "{}", None])
def test_a_config_beside_the_run_does_not_overrule_its_args(reshard, cases, text):
    cases.copy(LLAMA, "in")
    stale = Path(base(cases, LLAMA, vocab_size=40), "config.json").read_text()
    Path("in/config.json").write_text(stale if text is None else text)
    reshard("convert", "in", "out", "--to", "hf")
    assert vocabulary_of("out") == 50


def test_all_rows_of_an_unpadded_model_are_tokens(reshard, cases):
    reshard("convert", base(cases, LLAMA, vocab_size=40), "out", *TO_MEGATRON)
    assert args_in("out").vocab_size == 50


def test_a_size_that_the_tokenizer_overruled_gets_a_warning(reshard, cases):
    set_args(cases.copy(LLAMA, "in"), tokenizer_type="HuggingFaceTokenizer")
    assert "--vocab-size" in reshard("convert", "in", "out", "--to", "hf", "--quiet").stderr


def test_the_oldest_names_do_not_tell_the_order_of_qkv(reshard, cases):
    case = "megatron/legacy_v0_tp2_gpt2"
    edit_ranks(cases.copy(case, "in"), lambda state: state.update(checkpoint_version=2.0))
    reshard("merge", "in", "merged")
    args = ("convert", "merged", "out", "--to", "hf", "--like", base(cases, case))
    reshard.refuses(*args, saying=["checkpoint_version"])


def test_scaled_rope_needs_a_base_that_has_it(reshard, cases):
    case = "megatron/meta_llama3_mp4"
    params = cases.copy(case, "in") / "params.json"
    params.write_text(json.dumps(json.loads(params.read_text()) | {"use_scaled_rope": True}))
    args = ("convert", "in", "out", "--to", "hf", "--like", base(cases, case))
    reshard.refuses(*args, saying=["use_scaled_rope"])


def test_the_rotary_base_may_be_among_the_scaling_settings(reshard, cases):
    scaling = {"rope_type": "default", "rope_theta": 500000}
    reshard("convert", base(cases, LLAMA, rope_scaling=scaling), "out", *TO_MEGATRON)
    assert args_in("out").rotary_base == 500000


def test_translated_experts_are_stacked_as_published_ones_are(reshard, cases):
    case = "megatron/torch_ep2_mixtral"
    reshard("convert", cases.input(case), "got", "--to", "fsdp-full", "--like", base(cases, case))
    reshard("convert", "base", "want", "--to", "fsdp-full")
    assert_same_tensors(read_tensors("got"), read_tensors("want"))
    assert Path("got/config.json").read_text() == Path("base/config.json").read_text()


def test_a_files_own_degree_counts_before_its_shapes(reshard, cases):
    file = cases.input("megatron/ms_gpt3_tp1") / "model" / "mp_rank_00_model_states.pt"
    weights = torch.load(file)
    Path("in").mkdir()
    torch.save({"module": weights.get("module", weights), "mp_world_size": 2}, f"in/{file.name}")
    reshard.refuses("merge", "in", "out", saying=["mp_rank_01"])
