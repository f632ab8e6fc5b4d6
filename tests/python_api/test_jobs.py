"""merge, convert and inspect as functions."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import reshard
from checks import TIMEOUT_S, assert_same_tensors, names_in, read_tensors, without_steps

SHARDED = "fsdp/tiny-fsdp2-sharded"


@pytest.fixture
def weights():
    tensors = {f"net.{name}.weight": torch.randn(64, 64) for name in "abc"}
    save_file(tensors, "in.safetensors")
    return tensors


def test_merge_writes_the_live_weights_and_reports_its_files(cases):
    report = reshard.merge(cases.input(SHARDED), Path("out"))
    assert_same_tensors(read_tensors("out"), cases.expected(SHARDED))
    assert report.keys() == reshard.Report.__annotations__.keys()
    assert [os.path.getsize(file["path"]) for file in report["files"]] == [report["bytes"]]


def test_merge_takes_the_part_and_the_format(cases):
    reshard.merge(cases.input(SHARDED), "out", part="optimizer", format="torch", sync=True)
    assert all(name.endswith(".bin") for name in names_in("out"))
    want = cases.expected(SHARDED, "optimizer")
    assert_same_tensors(without_steps(read_tensors("out")), without_steps(want))


@pytest.mark.parametrize("dtype", ["float16", torch.float16, np.float16, np.dtype("float16")])
def test_a_dtype_is_a_name_or_a_type_of_torch_or_numpy(weights, dtype):
    reshard.merge("in.safetensors", "out", dtype=dtype)
    assert_same_tensors(read_tensors("out"), {name: one.half() for name, one in weights.items()})


def test_a_pattern_is_a_string_or_many(weights):
    patterns = (pattern for pattern in ["*.a.*", "*.b.*"])
    reshard.merge("in.safetensors", "out", include=patterns, exclude="*.b.*", strip_prefix="net.")
    assert_same_tensors(read_tensors("out"), {"a.weight": weights["net.a.weight"]})


@pytest.mark.parametrize("size", [20_000, "20kB"])
def test_a_shard_size_is_a_number_or_text(weights, size):
    reshard.merge("in.safetensors", "out", max_shard_size=size, threads=1)
    assert len(list(Path("out").glob("*.safetensors"))) == 3


def test_a_dry_run_writes_nothing(weights):
    assert reshard.merge("in.safetensors", "out", dry_run=True)["dry_run"]
    assert names_in(".") == ["in.safetensors"]


def test_only_force_replaces_an_output(weights):
    reshard.merge("in.safetensors", "out")
    with pytest.raises(reshard.ExistsError):
        reshard.merge("in.safetensors", "out", include="*.a.*")
    reshard.merge("in.safetensors", "out", include="*.a.*", force=True)
    assert list(read_tensors("out")) == ["net.a.weight"]


@pytest.mark.parametrize("optimizer", [True, False])
def test_convert_writes_for_another_number_of_ranks(cases, optimizer):
    reshard.convert(cases.input(SHARDED), "out", to="dcp", dp=3, optimizer=optimizer)
    found = reshard.inspect("out")
    assert (found["format"], found["ranks"]) == ("dcp", 3)
    assert ("optimizer" in found["parts"]) == optimizer


def test_what_the_command_warns_of_is_a_warning_at_the_call():
    save_file({"w": torch.tensor([1e30])}, "in.safetensors")
    with pytest.warns(UserWarning) as caught:
        reshard.convert("in.safetensors", "out", to="hf", exclude="nothing")
    assert {warning.filename for warning in caught} == {__file__}


def test_inspect_gives_what_the_command_prints(cases, executable):
    printed = subprocess.check_output(
        [executable, "inspect", cases.input(SHARDED), "--tensors", "--map", "--digest", "--json"]
    )
    found = reshard.inspect(cases.input(SHARDED), tensors=True, map=True, digest=True)
    assert found == json.loads(printed)
    assert found.keys() | {"rules"} == reshard.Inspection.__annotations__.keys()
    rules = subprocess.check_output([executable, "inspect", cases.input(SHARDED), "--rules"])
    assert reshard.inspect(cases.input(SHARDED), with_rules=True)["rules"] == rules.decode()


def test_progress_rises_to_the_total_on_the_calling_thread(weights):
    calls = []
    reshard.merge(
        "in.safetensors", "out", progress=lambda *at: calls.append((*at, threading.get_ident()))
    )
    done, totals, threads = zip(*calls, strict=True)
    assert list(done) == sorted(done)
    assert done[-1] == totals[-1] > 0
    assert set(threads) == {threading.get_ident()}


def test_an_exception_from_progress_stops_the_job_and_leaves_nothing(weights):
    with pytest.raises(ZeroDivisionError):
        reshard.merge("in.safetensors", "new/out", progress=lambda done, total: 1 / 0)
    assert names_in(".") == ["in.safetensors"]


@pytest.fixture
def long_input():
    """Gigabytes of holes: a job on it is still running when the test acts."""
    size = 8 << 30
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    with open("in.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + size)
    return "in.safetensors"


def test_python_runs_during_a_job_and_ctrl_c_stops_it_and_leaves_nothing(long_input):
    ended = threading.Event()

    def interrupt_once_writing():
        while not ended.wait(0.001):
            if os.path.isdir("out") and os.listdir("out"):
                os.kill(os.getpid(), signal.SIGINT)
                return

    # A shell starts background jobs with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=interrupt_once_writing)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            reshard.merge(long_input, "out")
    finally:
        ended.set()
        thread.join()
        signal.signal(signal.SIGINT, handler)
    assert names_in(".") == [long_input]


@pytest.mark.parametrize(
    "option",
    [
        {"part": "all"},
        {"format": "gguf"},
        {"dtype": "float7"},
        {"max_shard_size": "big"},
        {"max_shard_size": -1},
        {"replicas": "last"},
        {"threads": -1},
    ],
    ids=str,
)
def test_a_bad_option_is_a_usage_error_that_names_it(weights, option):
    with pytest.raises(reshard.UsageError, match=next(iter(option))) as raised:
        reshard.merge("in.safetensors", "out", **option)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("fsdp/bad-missing-distcp", reshard.NotFoundError),
        ("fsdp/bad-flipped-bit", reshard.DamagedError),
        ("torch/sparse", reshard.UnsupportedError),
    ],
)
def test_errors_are_one_family_and_survive_pickling(cases, case, kind):
    with pytest.raises(kind) as raised:
        reshard.merge(cases.input(case), "out")
    error, copy = raised.value, pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, reshard.ReshardError)
    assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))


def test_a_path_that_is_not_utf8_works_and_is_named_in_errors(weights):
    name = os.fsdecode(b"caf\xe9")
    with pytest.raises(reshard.NotFoundError, match="caf"):
        reshard.inspect(name)
    reshard.merge("in.safetensors", name)
    assert reshard.open(name).model.keys() == weights.keys()


def test_torch_is_imported_only_for_what_needs_it(weights):
    script = """
import sys, reshard
assert "numpy" not in sys.modules
reshard.merge("in.safetensors", "out", dtype="bfloat16")
assert reshard.open("out").model["net.a.weight"][0].dtype.name == "bfloat16"
assert "torch" not in sys.modules
"""
    env = os.environ | {"PYTHONPATH": str(Path(reshard.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=TIMEOUT_S)


def test_dtype_of_takes_names_and_torchs_types():
    save_file({name: torch.ones(2) for name in "abc"}, "in.safetensors")
    reshard.merge("in.safetensors", "out", dtype="bf16", dtype_of={"a": torch.float16, "b": "fp32"})
    dtypes = {name: tensor.dtype for name, tensor in read_tensors("out").items()}
    assert dtypes == {"a": torch.float16, "b": torch.float32, "c": torch.bfloat16}
