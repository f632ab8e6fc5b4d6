"""`diff`, digests and `--verify`, against the live models' tensors and against torch."""

import json
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import save_file

import reshard as package
from checks import bytes_of, list_cases
from command.inputs import SHARDED, random_weights
from reliability.edits import ZERO2, edited_tensor, moment_of, optimizer_file

CASES = [case for case in list_cases() if "model" in case.parts]


def params(cases):
    return [pytest.param(case, id=case.name) for case in cases]


@pytest.fixture
def differences(reshard):
    def find(*args, **options):
        result = reshard.run("diff", *args, "--json", **options)
        comparison = json.loads(result.stdout)
        assert result.returncode == (0 if comparison.get("equal") else 1), result.stderr
        assert comparison["tensors"] > 0
        return {one["name"]: one for one in comparison["differences"]}

    return find


@pytest.mark.parametrize("case", params(CASES))
def test_a_case_equals_its_live_model(differences, cases, case):
    args = case.description["path"], "expected/model.safetensors", *case.description.get("args", [])
    assert differences(*args, cwd=cases.folder / case.name) == {}


@pytest.mark.parametrize("case", params(case for case in CASES if case.has_hf))
def test_megatron_and_meta_equal_their_hugging_face_model(differences, cases, case):
    source = cases.folder / case.name / case.description["path"]
    assert differences(source, cases.hf(case.name)) == {}
    assert differences(cases.hf(case.name), source) == {}


def test_a_change_shows_through_the_name_map(differences, cases, reshard):
    case = "megatron/torch_tp2_llama"
    reshard("convert", cases.hf(case), "changed", "--to", "hf")
    weights = {name: tensor.clone() for name, tensor in reshard.merged("changed").items()}
    weights["model.layers.1.self_attn.k_proj.weight"][3, 2] += 1
    save_file(weights, "changed/model.safetensors")
    (found,) = differences(cases.input(case), "changed").values()
    assert (found["name"], found["index"]) == ("model.layers.1.self_attn.k_proj.weight", [3, 2])


def test_every_kind_of_difference_is_listed(differences):
    a = {name: torch.ones(2, 3) for name in ("same", "gone", "shape", "dtype", "zero", "nan")}
    b = {name: a[name].clone() for name in a if name != "gone"} | {"new": torch.ones(1)}
    b |= {"shape": torch.ones(3, 2), "dtype": a["dtype"].half()}
    a["zero"][0, 1], b["zero"][0, 1], b["nan"][1, 2] = 0.0, -0.0, torch.nan
    save_file(a, "a.safetensors")
    torch.save(b, "b.pt")
    found = differences("a.safetensors", "b.pt")
    assert {name: (d["kind"], d["count"], d["largest_error"]) for name, d in found.items()} == {
        "gone": ("only_in_a", None, None),
        "new": ("only_in_b", None, None),
        "shape": ("shape", None, None),
        "dtype": ("dtype", 0, 0),
        "zero": ("values", 1, 0),
        "nan": ("values", 1, None),
    }


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize(("atol", "rtol"), [(0, 0), (1e-3, 0), (0, 2e-3), (1e-4, 1e-3)])
def test_counts_errors_and_places_are_torchs(differences, threads, atol, rtol):
    a = torch.randn(701, 503, generator=torch.Generator().manual_seed(0))
    b = a.bfloat16()
    torch.save({"w": a.T.contiguous().T}, "a.pt")
    save_file({"w": b}, "b.safetensors")
    options = "--atol", atol, "--rtol", rtol, "--threads", threads
    found = differences("a.pt", "b.safetensors", *options)["w"]
    is_far = ~torch.isclose(a.double(), b.double(), rtol, atol)
    errors = (a.double() - b.double()).abs() * is_far
    assert (found["count"], found["largest_error"]) == (int(is_far.sum()), float(errors.max()))
    assert found["index"] == list(divmod(int(errors.argmax()), 503))


def test_a_cast_is_equal_under_its_dtype_or_a_tolerance(differences, reshard, cases):
    source = cases.input(SHARDED)
    reshard("merge", source, "out", "--dtype", "bf16")
    assert {one["kind"] for one in differences(source, "out").values()} == {"dtype"}
    assert differences(source, "out", "--dtype", "bf16") == {}
    assert differences(source, "out", "--rtol", 2**-8) == {}
    assert differences(source, "out", "--rtol", 2**-12) != {}
    reshard.refuses("diff", source, "out", "--atol", -1, saying=["--atol"])


def test_the_optimizer_is_compared_across_frameworks(differences, reshard, cases):
    reshard("convert", cases.input(ZERO2), "fsdp", "--to", "fsdp", "--dp", 3)
    assert differences(cases.input(ZERO2), "fsdp") == {}
    with edited_tensor(cases.copy(ZERO2, "in") / optimizer_file(0), moment_of) as moment:
        moment[16] += 1  # After two parameters of one element each, in rows of 13.
    (found,) = differences("in", "fsdp").values()
    assert (found["part"], found["name"]) == ("optimizer", "state.embed.weight.exp_avg")
    assert found["index"] == [1, 1]


def test_another_learning_rate_is_a_difference(differences):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    optimizer = torch.optim.AdamW(model.named_parameters())
    optimizer.step()
    for name, rate in (("a.pt", 0.1), ("b.pt", 0.2)):
        optimizer.param_groups[0]["lr"] = rate
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, name)
    assert differences("a.pt", "b.pt")["lr"]["kind"] == "setting"


def test_a_part_that_only_one_has_is_never_passed_over_in_silence(reshard, cases):
    reshard("merge", cases.input(SHARDED), "out")
    assert "optimizer" in reshard("diff", cases.input(SHARDED), "out", "--quiet").stderr
    reshard.refuses("diff", cases.input(SHARDED), "out", "--part", "optimizer", saying=["out"])


def test_damage_is_an_error_and_not_a_difference(reshard, cases):
    reshard.refuses("diff", *[cases.input("fsdp/bad-flipped-bit")] * 2, saying=["crc"])


def digest_by_the_manual(tensor):
    data, size = bytes_of(tensor).numpy().tobytes(), 65536 * tensor.element_size()
    blocks = enumerate(data[at : at + size] for at in range(0, len(data), size))
    hashes = [xxhash.xxh3_128_intdigest(block, seed=number) for number, block in blocks]
    high, low = (sum(one >> shift for one in hashes) % 2**64 for shift in (64, 0))
    kind = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return xxhash.xxh3_128_hexdigest(f"{kind} {high:016x}{low:016x}".encode())


@pytest.mark.parametrize("threads", [1, 7])
def test_digests_are_what_the_manual_defines(reshard, threads):
    weights = random_weights() | {"large": torch.randn(700, 301).T, "empty": torch.ones(0, 2)}
    weights |= {"count": torch.tensor(3), "half": torch.randn(65537).bfloat16()}
    torch.save(weights, "in.pt")
    found = reshard.json("inspect", "in.pt", "--digest", "--threads", threads)["digests"]["model"]
    assert found["tensors"] == {name: digest_by_the_manual(one) for name, one in weights.items()}
    listing = "".join(f"{digest}{name}\0" for name, digest in sorted(found["tensors"].items()))
    assert found["digest"] == xxhash.xxh3_128_hexdigest(listing.encode())
    assert f"{found['digest']}  model" in reshard("inspect", "in.pt", "--digest").stdout


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (SHARDED, "--dp 5"),
        (SHARDED, "--to fsdp-full"),
        ("fsdp/dcp-zstd-w2", "--dp 3"),
        ("fsdp/dcp-fsdp2-tp2-uneven", "--dp 3"),
        (ZERO2, "--dp 3 --zero-stage 3"),
        ("deepspeed/3d-pp2-tp2-dp2", "--dp 3"),
        ("deepspeed/3d-pp2-tp2-dp2", "--tp 1 --pp 1"),
        ("deepspeed/moe-ep2-dp4-zero2", "--dp 2"),
        ("megatron/torch_tp2_llama", "--tp 4 --pp 2 --names te"),
        ("megatron/torch_tp2_dp2_distopt", "--to megatron-dist --tp 1"),
        ("megatron/legacy_v0_tp2_gpt2", "--to megatron-dist --names local"),
        ("megatron/ms_gpt3_tp2", "--tp 4"),
    ],
)
def test_another_layout_is_verified_and_has_the_same_digests(reshard, cases, case, options):
    source = cases.input(case)
    assert reshard.json("convert", source, "out", *options.split(), "--verify")["verified"]
    before, after = (reshard.json("inspect", one, "--digest")["digests"] for one in (source, "out"))
    assert before == after
    assert reshard.json("diff", source, "out")["parts"] == list(before)
    reshard("verify", "out")


@pytest.mark.parametrize("case", params(CASES))
def test_verify_accepts_every_output_that_is_written(reshard, cases, case, tmp_path):
    source = case.description["path"], *case.description.get("args", [])
    jobs = [["merge", "--max-shard-size", 2000], ["merge", "--format", "torch", "--dtype", "bf16"]]
    targets = "hf", "dcp", "fsdp", "fsdp-full", "megatron", "megatron-dist", "modelscope"
    jobs += [["convert", "--to", target] for target in targets]
    jobs += [["convert", "--to", "deepspeed", "--zero-stage", n, "--dp", 2] for n in (1, 3)]
    for number, (verb, *options) in enumerate(jobs):
        args = [verb, source[0], tmp_path / str(number), *source[1:], *options]
        result = reshard.run(*args, "--verify", cwd=cases.folder / case.name)
        if result.returncode != 0:
            assert reshard.run(*args, cwd=cases.folder / case.name).returncode == 2, result.stderr


def test_python_gets_what_the_command_prints(reshard, cases):
    source = cases.input(SHARDED)
    assert package.convert(source, "out", dtype="bf16", verify=True, resume=True)["verified"]
    comparison = package.diff(source, Path("out"), part="model", atol=1e-5)
    printed = reshard.run("diff", source, "out", "--part", "model", "--atol", 1e-5, "--json")
    assert comparison == json.loads(printed.stdout)
    assert comparison.keys() == package.Comparison.__annotations__.keys()
    assert package.diff(source, "out", dtype=torch.bfloat16)["equal"] and not comparison["equal"]


@pytest.mark.parametrize("target", ["hf", "dcp"])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_cast_of_a_mixed_precision_run_equals_it(differences, reshard, cases, target, dtype):
    source = cases.input("deepspeed/zero2-dp3-fp16")
    reshard("convert", source, "out", "--to", target, "--dtype", dtype)
    assert differences(source, "out", "--dtype", dtype) == {}


def test_more_tokens_are_not_taken_for_padding(differences, reshard, cases):
    source = cases.input("megatron/torch_tp2_llama")
    weights, name = reshard.merged(source), "embedding.word_embeddings.weight"
    torch.save(weights | {name: torch.cat([weights[name], weights[name][:3]])}, "more.pt")
    assert differences(source, "more.pt")[name]["kind"] == "shape"
