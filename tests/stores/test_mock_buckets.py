"""What a job asks of a store, and what it does when a request fails."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import reshard as api
from checks import REPOSITORY, TIMEOUT_S
from reshard._stores import base, bucket, s3
from stores.mock_service import error
from stores.real_bucket import files_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LLAMA = REPOSITORY / "examples/llama-fsdp"
IN, OUT = "s3://bucket/in", "s3://bucket/out"


def save_dcp(mock, ranks, tensors=8, rows=1024):
    torch.manual_seed(0)
    torch.save({f"w{i}": torch.randn(rows, 1024) for i in range(tensors)}, "whole.pt")
    api.convert("whole.pt", "in", to="dcp", dp=ranks)
    mock.put_folder(Path("in"), "/bucket/in")


def at_request(number, fault):
    counter = itertools.count()
    return lambda request: fault if next(counter) == number else None


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_each_cloud_gives_the_bytes_of_a_local_job(mock, scheme):
    save_dcp(mock, ranks=2, tensors=5)
    api.merge("in", "out")
    for force in (False, True):
        api.merge(f"{scheme}://bucket/in", f"{scheme}://bucket/out", verify=True, force=force)
        assert mock.below("/bucket/out") == files_in("out")
    assert all("if-match" in one.headers for one in mock.requests if one.range)


@pytest.mark.parametrize("options", [{"to": "hf"}, {"dp": 3}])
def test_reads_are_joined(mock, options):
    save_dcp(mock, ranks=16)
    Path("in/config.json").write_text("{}")
    mock.put_folder(Path("in"), "/bucket/in")
    api.convert(IN, OUT, **options)
    reads = [one for one in mock.requests if one.range and "/in/" in one.path]
    assert len(reads) <= 3 * 4 + 4 * 18
    assert mock.bytes_sent_of(".distcp") < 1.05 * (32 << 20)


def test_inspect_reads_metadata_and_a_slice_its_bytes(mock):
    save_dcp(mock, ranks=2)
    api.inspect(IN)
    assert mock.bytes_sent_of(".distcp") < 20_000
    mock.requests.clear()
    assert api.open(IN).model["w3"][100:110].shape == (10, 1024)
    assert 40_960 <= mock.bytes_sent_of(".distcp") < 70_000


@pytest.mark.parametrize("fault", [error(403, "AccessDenied"), error(500, "InternalError"), "cut"])
def test_after_any_failed_request_the_output_is_right_or_absent(mock, monkeypatch, fault):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    api.convert(LLAMA, "in", optimizer=False)
    api.convert("in", "out", dp=3)
    mock.put_folder(Path("in"), "/bucket/in")
    before = dict(mock.objects)
    for number in itertools.count():
        mock.objects, mock.requests = dict(before), []
        mock.fault = at_request(number, fault)
        try:
            api.convert(IN, OUT, dp=3)
            assert mock.below("/bucket/out") == files_in("out"), number
        except api.ReshardError as problem:
            assert "s3://bucket" in str(problem) and "secret" not in str(problem), number
            # If only the answer to the last request is lost, the output is whole.
            assert mock.below("/bucket/out") in ({}, files_in("out")), (number, problem)
        assert mock.below("/bucket/in") == files_in("in")
        if number >= len(mock.requests):
            break
    assert number > 15


@pytest.mark.parametrize("fault", [error(429, "SlowDown"), error(503, "SlowDown"), "cut", "stall"])
def test_passing_faults_are_retried(mock, monkeypatch, fault):
    monkeypatch.setattr(bucket, "STALL_SECONDS", 0.5)
    save_dcp(mock, ranks=1, tensors=3)
    api.merge("in", "out")
    seen = set()

    def once_for_each_kind(request):
        kind = request.method, bool(request.range), "partNumber" in request.query
        # A request that starts or completes an upload must not be repeated after silence.
        if kind in seen or (request.method == "POST" and isinstance(fault, str)):
            return None
        seen.add(kind)
        return fault

    mock.fault = once_for_each_kind
    api.merge(IN, OUT)
    assert mock.below("/bucket/out") == files_in("out")


def test_retries_have_a_bound_and_a_failed_upload_is_aborted(mock, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    save_dcp(mock, ranks=1, tensors=5)
    mock.fault = lambda one: error(503, "SlowDown") if one.query.get("partNumber") == "3" else None
    with pytest.raises(api.FileSystemError, match=r"model.safetensors: .*503 SlowDown"):
        api.merge(IN, OUT)
    assert sum(one.query.get("partNumber") == "3" for one in mock.requests) == 3
    assert (mock.below("/bucket/out"), mock.uploads) == ({}, {})


@pytest.mark.parametrize("when", ["/bucket/out/.reshard", "/bucket/out/model"])
def test_an_input_that_changes_is_named(mock, when):
    save_dcp(mock, ranks=2, tensors=2, rows=16)
    changed = bytes(len(mock.objects["/bucket/in/__1_0.distcp"]))

    def change(request):
        if request.path.startswith(when):
            mock.objects["/bucket/in/__1_0.distcp"] = changed

    mock.fault = change
    with pytest.raises(api.DamagedError, match=r"in/__1_0.distcp: it changed"):
        api.merge(IN, OUT)
    assert not mock.below("/bucket/out")


def test_a_user_may_have_only_their_own_prefix(mock):
    mock.put_folder(LLAMA, "/bucket/team/in")

    def deny_others(request):
        is_own = request.query.get("prefix", request.path[8:]).startswith(("team/in", "team/out"))
        return None if is_own or "delete" in request.query else error(403, "AccessDenied")

    mock.fault = deny_others
    api.convert("s3://bucket/team/in", "s3://bucket/team/out", dp=3)
    api.convert(LLAMA, "out", dp=3)
    assert mock.below("/bucket/team/out") == files_in("out")


def test_an_unfinished_output_is_refused_and_resumed(mock):
    mock.put_folder(LLAMA, "/bucket/in")
    api.convert(LLAMA, "out", dp=3)
    last = "pytorch_model_fsdp_0/.metadata"
    mock.fault = lambda one: (
        error(403, "AccessDenied") if one.path == f"/bucket/out/{last}" else None
    )
    with pytest.raises(api.FileSystemError):
        api.convert(IN, OUT, dp=3, resume=True)
    mock.fault = lambda one: None
    # Not even an output that has all its files counts while its mark is there.
    mock.objects[f"/bucket/out/{last}"] = files_in("out")[last]
    for path in (OUT, f"{OUT}/pytorch_model_fsdp_0"):
        with pytest.raises(api.DamagedError, match="not finished"):
            api.merge(path, "merged")
    with pytest.raises(api.ExistsError, match="resume=True"):
        api.convert(IN, OUT, dp=3)

    spoiled = "/bucket/out/optimizer_0/__1_0.distcp"
    mock.objects[spoiled] = bytes(len(mock.objects[spoiled]))
    mock.requests.clear()
    assert api.convert(IN, OUT, dp=3, resume=True)["kept_files"] == len(files_in("out")) - 3
    assert sum(one.method == "PUT" for one in mock.requests) == 1 + 3
    assert mock.below("/bucket/out") == files_in("out")
    assert api.convert(IN, OUT, dp=3, resume=True)["kept_files"] == len(files_in("out"))


def test_resume_replaces_only_what_the_mark_covers(mock):
    mock.put_folder(LLAMA / "checkpoint-3", "/bucket/in")
    for folder in ("in", "out"):
        mock.objects[f"/bucket/{folder}/.reshard-unfinished-0"] = b"model.safetensors\n"
    mock.objects["/bucket/out/config.json"] = b"{}"
    before = dict(mock.objects)
    with pytest.raises(api.ExistsError, match=r"config.json"):
        api.convert(IN, OUT, to="hf", resume=True)
    with pytest.raises(api.ExistsError, match="never changed"):
        api.convert(IN, IN, to="hf", dtype="bf16", resume=True, force=True)
    assert mock.objects == before


def test_a_lone_file_of_weights_does_not_outlive_a_changed_input(mock):
    mock.put_folder(LLAMA, "/bucket/in")
    shard = "/bucket/in/checkpoint-3/pytorch_model_fsdp_0/__1_0.distcp"

    def change(request):
        if request.path == "/bucket/out/model.safetensors":
            mock.objects[shard] = bytes(len(mock.objects[shard]))

    mock.fault = change
    with pytest.raises(api.DamagedError, match="it changed"):
        api.convert(IN, OUT, to="hf", resume=True)
    assert "config.json" in mock.below("/bucket/out")
    assert "model.safetensors" not in mock.below("/bucket/out")


def test_a_mark_counts_in_a_copy_and_in_a_further_folder(mock):
    api.convert(LLAMA, "copy", dp=2)
    mock.put_folder(Path("copy"), "/bucket/in")
    mock.objects["/bucket/.reshard-unfinished-0"] = b"in\n"
    with pytest.raises(api.DamagedError, match="not finished"):
        api.merge("copy", "out", with_folders=[IN])
    Path("copy/.reshard-unfinished-0").write_text("pytorch_model_fsdp_0\n")
    with pytest.raises(api.DamagedError, match="not finished"):
        api.merge("copy", "out")


@pytest.mark.parametrize("key", ["runs//x", "runs/.reshard-unfinished-0"])
def test_what_others_keep_in_the_folder_above_does_no_harm(mock, key):
    mock.put_folder(LLAMA, "/bucket/runs/in")
    mock.objects[f"/bucket/{key}"] = b"other\n"
    mock.fault = lambda one: error(404, "NoSuchKey") if one.path == f"/bucket/{key}" else None
    assert api.merge("s3://bucket/runs/in", "out")["tensors"] > 0


def test_a_folder_has_a_limit_on_its_names(mock, monkeypatch):
    monkeypatch.setattr(base, "MOST_NAMES", 100)
    mock.objects |= {f"/bucket/full/{number}": b"" for number in range(101)}
    with pytest.raises(api.UnsupportedError, match=r"s3://bucket/full: .* more than 100 names"):
        api.inspect("s3://bucket/full")


def test_force_replaces_an_output_but_never_the_input(mock):
    mock.put_folder(LLAMA / "checkpoint-3", "/bucket/in")
    api.convert(IN, OUT, dp=5)
    with pytest.raises(api.ExistsError):
        api.convert(IN, OUT, dp=2)
    api.convert(IN, OUT, dp=2, force=True)
    api.convert(LLAMA, "out", dp=2)
    assert mock.below("/bucket/out") == files_in("out")
    with pytest.raises(api.ExistsError, match="never changed"):
        api.convert(IN, f"{IN}/", dp=3, force=True)


def test_ctrl_c_aborts_the_open_upload(mock, executable):
    save_dcp(mock, ranks=1, tensors=20)

    def interrupt(request):
        if request.query.get("partNumber") == "1":
            process.send_signal(signal.SIGINT)
            time.sleep(0.3)

    mock.fault = interrupt
    # A shell makes what it starts in the background ignore Ctrl-C.
    process = subprocess.Popen(["env", "--default-signal=INT", executable, "merge", IN, OUT, "-q"])
    assert process.wait(TIMEOUT_S) == -signal.SIGINT
    assert (mock.below("/bucket/out"), mock.uploads) == ({}, {})


def test_keys_are_asked_for_again_before_they_expire(mock, monkeypatch):
    monkeypatch.setattr(s3, "_SHORTEST_LIFE", s3.timedelta(0))
    numbers, current = itertools.count(), s3._current_keys
    monkeypatch.setattr(
        s3, "_current_keys", lambda keys: current(keys) | {"token": str(next(numbers))}
    )
    mock.put_folder(LLAMA, "/bucket/in")
    api.verify(IN)
    assert len({one.headers["x-amz-security-token"] for one in mock.requests}) > 1


@pytest.mark.parametrize(
    "url",
    ["s3://key:secret@bucket/run", "s3://key:se/cret@bucket/a", "az://bucket/a?sv=1&sig=secret"],
)
def test_a_url_with_a_secret_is_refused_without_showing_it(reshard, mock, url):
    for words in (("inspect", url), ("convert", LLAMA, "out", "--like", url)):
        done = reshard.run(*words, "--json")
        assert done.returncode == 2 and "cret" not in done.stdout + done.stderr
    assert not mock.requests


def test_what_is_missing_is_named_with_its_install_command(executable, monkeypatch):
    alone = shutil.copy(executable, "reshard")
    done = subprocess.run(
        [f"./{alone}", "inspect", IN], env={"PATH": ""}, capture_output=True, text=True
    )
    assert done.returncode == 2 and "pip install '.[buckets]'" in done.stderr
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    monkeypatch.delitem(sys.modules, "reshard._stores.s3")
    with pytest.raises(api.UnsupportedError, match="pip install obstore botocore"):
        api.inspect(IN)


def test_a_fork_is_refused_and_does_not_hang(mock):
    mock.put_folder(LLAMA, "/bucket/in")
    script = f"""
import os, reshard
reshard.inspect({IN!r})
if os.fork() == 0:
    try:
        reshard.inspect({IN!r})
    except reshard.UnsupportedError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY / "python")}
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=60)
    assert b"after a fork" in said
