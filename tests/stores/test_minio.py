"""Jobs in a real S3 server give the bytes of the same jobs on a disk."""

import os
import random
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import reshard as api
from checks import REPOSITORY, assert_same_tensors, list_cases, read_tensors
from reshard.dcp import Reader, Writer
from stores.real_bucket import files_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LLAMA = REPOSITORY / "examples/llama-fsdp"


def sample_of_cases():
    """Some of each family, and those that are not read in order. RESHARD_MATRIX asks for all."""
    cases = [one for one in list_cases() if "model" in one.parts and "args" not in one.description]
    if os.environ.get("RESHARD_MATRIX") == "all":
        return cases
    odd = ("fsdp/dcp-zstd-w2", "fsdp/dcp-safetensors-items-w2", "torch/deflated", "torch/views")
    chosen = [one for one in cases if one.name in odd]
    for family in ("torch/", "fsdp/", "megatron/", "deepspeed/"):
        chosen += random.Random(0).sample([one for one in cases if one.name.startswith(family)], 5)
    return chosen


def outcome(job, *paths, **options):
    try:
        return job(*paths, **options)["tensors"]
    except api.ReshardError as error:
        return type(error)


@pytest.mark.parametrize("case", sample_of_cases(), ids=lambda case: case.name)
def test_from_bucket_to_bucket(bucket, cases, case):
    inner = case.description["path"]
    local = cases.folder / case.name / inner
    url = bucket.put_folder(cases.input(case.name), "input").removesuffix("input") + inner
    api.merge(url, bucket.url("merged"), verify=True)
    api.merge(local, "merged")
    assert bucket.below("merged") == files_in("merged")
    converted = outcome(api.convert, local, "converted")
    assert outcome(api.convert, url, bucket.url("converted")) == converted
    assert bucket.below("converted") == files_in("converted")
    assert api.verify(url)["ok"] == api.verify(local)["ok"]


def test_the_command_hands_every_verb_over(reshard, bucket):
    run = bucket.put_folder(LLAMA, "a run/é+%#")
    reshard("convert", LLAMA, "local", "--to", "hf")
    reshard("convert", run, bucket.url("hf"), "--to", "hf", "--memory", "200MiB")
    assert bucket.below("hf") == files_in("local")
    reshard("convert", LLAMA, "like", "--to", "hf", "--like", bucket.url("hf"))
    assert files_in("like") == files_in("local")
    reshard("average", run, "local", "mean", "--to", "hf")
    reshard("diff", bucket.url("hf"), "mean")
    reshard("verify", run)
    digests = [reshard.json("inspect", path, "--digest")["digests"] for path in (run, LLAMA)]
    assert digests[0] == digests[1]
    reshard("merge-weights", f"{run}/checkpoint-3/pytorch_model_fsdp_0", bucket.url("one"))
    assert list(bucket.below("one")) == ["model.safetensors"]


def save_large(folder="in"):
    """This takes several parts and stretches, and has a transposed tensor."""
    torch.manual_seed(0)
    weights = {f"w{i}": torch.randn(1500, 1000 + i) for i in range(6)}
    weights["transposed"] = torch.randn(900, 1200).t()
    Path(folder).mkdir()
    torch.save(weights, f"{folder}/pytorch_model.bin")
    return weights


def test_large_files_go_in_parts_with_checksums(bucket):
    weights = save_large()
    api.convert(bucket.put_folder("in", "in"), bucket.url("dcp"), to="dcp", dp=2, memory="192MiB")
    api.convert("in", "dcp", to="dcp", dp=2)
    assert bucket.below("dcp") == files_in("dcp")
    stored = bucket.get("dcp/__0_0.distcp")
    assert stored["ETag"].endswith('-3"') and "ChecksumCRC64NVME" in stored
    api.merge(bucket.url("dcp"), "back", memory="192MiB")
    assert_same_tensors(read_tensors("back"), weights)


def test_an_interrupt_aborts_the_uploads(bucket):
    save_large()

    def interrupt(done_bytes, total_bytes):
        if done_bytes > 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        api.merge(
            bucket.put_folder("in", "in"), bucket.url("out"), progress=interrupt, memory="192MiB"
        )
    assert (bucket.below("out"), bucket.open_uploads()) == ({}, [])


def test_open_gives_slices(bucket):
    weight = torch.arange(60.0).view(6, 10)
    Path("in").mkdir()
    save_file({"w": weight}, "in/model.safetensors")
    checkpoint = api.open(bucket.put_folder("in", "in"), framework="torch")
    assert checkpoint.path == bucket.url("in/model.safetensors")
    assert torch.equal(checkpoint.model["w"][1:4, ::3], weight[1:4, ::3])


def test_a_live_job_saves_and_loads(bucket):
    url = bucket.url("step")
    with warnings.catch_warnings(record=True):
        for seed in (0, 1):
            torch.manual_seed(seed)
            saved = {"model": {"w": torch.randn(70, 3)}, "epoch": seed}
            dcp.save(saved, storage_writer=Writer(url))
    assert sorted(bucket.below("step")) == [".metadata", "__0_1.distcp"]
    Path("copy").mkdir()
    for name, data in bucket.below("step").items():
        Path("copy", name).write_bytes(data)
    for reader in (Reader(url), dcp.FileSystemReader("copy")):
        loaded = {"model": {"w": torch.zeros(70, 3)}, "epoch": -1}
        dcp.load(loaded, storage_reader=reader)
        assert loaded["epoch"] == 1 and torch.equal(loaded["model"]["w"], saved["model"]["w"])


def test_a_wrong_key_and_a_missing_bucket_are_named(reshard, bucket, monkeypatch):
    run = bucket.put_folder(LLAMA, "run")
    reshard.refuses("inspect", "s3://absent/run", saying=["s3://absent", "no such bucket"])
    reshard.refuses("merge", LLAMA, "s3://absent/out", saying=["s3://absent", "no such bucket"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    said = reshard.refuses("inspect", run, saying=[run, "denied", "SignatureDoesNotMatch"])
    assert "secret" not in said and "dummy-key" not in said


def test_a_profile_gives_the_endpoint_and_keys_from_a_program(bucket, monkeypatch):
    run = bucket.put_folder(LLAMA, "run")
    Path("keys.json").write_text(
        '{"Version": 1, "AccessKeyId": "dummy-key", "SecretAccessKey": "dummy-secret",'
        ' "Expiration": "2099-01-01T00:00:00Z"}'
    )
    Path("config").write_text(
        f"[profile lab]\nregion = us-east-1\nendpoint_url = {os.environ['AWS_ENDPOINT_URL']}\n"
        "credential_process = cat keys.json\n"
    )
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "ENDPOINT_URL", "ENDPOINT_URL_S3"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert api.verify(run)["ok"]
