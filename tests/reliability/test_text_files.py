"""The text files that users edit or copy, as editors and other systems leave them."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from checks import assert_same_tensors
from reliability.side_inputs import Job, adapter, bridge, quantized

VARIANTS = {
    "mark": lambda text: ("\ufeff" + text).encode(),
    "crlf": lambda text: (text + "\n").replace("\n", "\r\n").encode(),
    "blank-lines": lambda text: f"\n {text} \n\n".encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}
LITTER = [".DS_Store", "._{}", "{}~", ".{}.swp", "#{}#", "Thumbs.db"]
CASES = [
    "deepspeed/zero2-dp2-two-tags",
    "deepspeed/universal-from-zero2",
    "fsdp/fsdp1-local-nested-w3",
    "fsdp/trainer-llama-tied-fsdp2",
    "megatron/dist_tp2_pp2_llama",
    "megatron/meta_llama2_mp2",
    "megatron/ms_gpt3_tp2",
    "megatron/torch_tp2_llama",
    "torch/hf-safetensors-sharded",
    "torch/hf-safetensors-tied",
]


@pytest.fixture(params=CASES)
def check(request, reshard, cases):
    """Copies a case here, with a rules file; then checks that it still gives its answer."""
    name = request.param
    cases.copy(name, "case", inner="..")
    description = cases.description(name)
    Path("case/rules.json").write_text(json.dumps({"version": 1, "rules": []}, indent=2))
    args = description["path"], *description.get("args", []), "--rules", "rules.json"

    def assert_unchanged():
        assert_same_tensors(reshard.merged(*args, cwd="case"), cases.expected(name))
        reshard("verify", *args, cwd="case")

    return assert_unchanged


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_way_that_text_is_saved_changes_nothing(check, variant):
    for path in [*Path("case").rglob("*.json"), *Path("case").rglob("latest*")]:
        path.write_bytes(VARIANTS[variant](path.read_text()))
    check()


def test_litter_is_ignored(check):
    for path in list(Path("case/input").rglob("*")):
        for pattern in LITTER:
            path.with_name(pattern.format(path.name)).write_bytes(b"\0\5\x16\7litter")
    check()


SIDE_VARIANTS = VARIANTS | {
    "trailing spaces": lambda text: text.replace("\n", " \t\n").encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}
# A space in front of only the first line would change what YAML means.
YAML_VARIANTS = SIDE_VARIANTS | {
    "blank-lines": lambda text: f"\n \n{text} \n\n".encode(),
    "by hand": lambda text: f"# Größe\n---\n{text}...\n".replace(": false", ": no").encode(),
}
JSON_VARIANTS = SIDE_VARIANTS | {
    "tabs": lambda text: json.dumps(json.loads(text), indent="\t").encode(),
}


def output_of(reshard, job):
    """The files that a job writes. Side files are parsed as the frameworks would parse them."""
    result = job.run(reshard)
    assert result.returncode == 0, result.stderr
    files = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    shutil.rmtree("out")
    return {
        path: json.dumps(json.loads(data)) if path.suffix == ".json" else data
        for path, data in files.items()
    }


def trainer(cases):
    """The step in trainer_state.json names the output's folder."""
    cases.copy("fsdp/trainer-llama-tied-fsdp2", "in", inner="checkpoint-3")
    job = Job(("--to", "deepspeed", "--zero-stage", 2, "--dp", 1), Path("in/trainer_state.json"))
    return job.with_settings(global_step=7)


def modelopt(_):
    job = quantized()
    weights = load_file("in/model.safetensors") | {"0.weight_scale_inv": torch.full([], 2.0)}
    save_file(weights, "in/model.safetensors")
    job.side_file.write_text("{}")
    job = job._replace(side_file=Path("in/hf_quant_config.json"))
    return job.with_text(json.dumps({"quantization": {"quant_algo": "FP8"}}, indent=2))


JOBS = {
    "adapter": lambda _: adapter(),
    "quantized": lambda _: quantized(),
    "modelopt": modelopt,
    "trainer": trainer,
    "bridge": bridge,
}


@pytest.mark.parametrize("kind", JOBS)
def test_the_way_that_a_side_file_is_saved_changes_nothing(reshard, cases, kind):
    job = JOBS[kind](cases)
    if kind == "bridge":
        job.with_text("losses: [.nan, .inf, -.inf]\n")
    else:
        job.with_settings(eva_config=[math.nan, math.inf, -math.inf, "größe"])
        job.side_file.write_text(json.dumps(json.loads(job.side_file.read_text()), indent=2))
    clean = job.side_file.read_text()
    expected = output_of(reshard, job)
    for name, variant in (YAML_VARIANTS if kind == "bridge" else JSON_VARIANTS).items():
        job.side_file.write_bytes(variant(clean))
        assert output_of(reshard, job) == expected, name


def test_yaml_means_what_it_means_to_pyyaml(reshard, cases):
    text = """
first: &first {a: 1, b: 2, '1': on, 'no': 'no'}
second: {b: 3, <<: [*first, {a: 4, c: Off}], d: 5, d: 6}
"""
    written = output_of(reshard, bridge(cases).with_text(text))
    carried = yaml.safe_load(written[Path("out/iter_0000002/run_config.yaml")])
    assert {key: carried[key] for key in ("first", "second")} == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("more", "cause"), [(b"a:\n\tb: 1\n", "tab"), ("# Größe\n".encode("latin-1"), "UTF-8")]
)
def test_yaml_that_pyyaml_refuses_too_has_its_cause_named(reshard, cases, more, cause):
    job = bridge(cases)
    job.side_file.write_bytes(job.side_file.read_bytes() + more)
    reshard.refuses("convert", "in", "out", *job.options, saying=[str(job.side_file), cause])


def test_the_mark_of_an_unfinished_upload_may_have_any_line_ending(reshard):
    job = adapter()
    Path("in/.reshard-unfinished-1").write_bytes(b"adapter_model.safetensors\r\n")
    reshard.refuses("convert", "in", "out", *job.options, saying=["has not finished"])
