"""Files from strangers: the limits, names that mean harm, and the objects that a pickle names."""

import json
import os
import resource
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import zstandard
from safetensors.torch import save_file

from checks import list_cases, names_in
from command.inputs import TRAINER, edited_metadata, random_weights, save_dcp, save_expanded

TENSOR = (
    b"ctorch._utils\n_rebuild_tensor_v2\n((X\7\0\0\0storagectorch\nFloatStorage\n"
    b"X\1\0\0\0000X\3\0\0\0cpuK\1tQK\0%b%b\x89}tR"
)
SCALAR = TENSOR % (b")", b")")


def text(data):
    return b"X" + struct.pack("<I", len(data)) + data


def save_pickle(body, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("in", "w", compression) as archive:
        archive.writestr("a/data.pkl", b"\x80\2" + body + b".")
        archive.writestr("a/data/0", bytes(4))


def save_header(header, size=None):
    Path("in").write_bytes(struct.pack("<Q", size or len(header)) + header)


def huge_header():
    save_header(b"{", 1 << 33)
    os.truncate("in", 1 << 34)


def zstd_bomb():
    save_dcp({"w": torch.ones(1), "note": "text"}, "in")
    with Path("in/bomb").open("wb") as file, zstandard.open(file, "wb") as stream:
        for _ in range(1200):
            stream.write(bytes(1 << 20))
    with edited_metadata("in") as metadata:
        (place,) = (at for index, at in metadata.storage_data.items() if index.fqn == "note")
        place.relative_path, place.offset = "bomb", 0
        place.length = Path("in/bomb").stat().st_size
        place.transform_descriptors = ["stream.zstd/1"]


def repeating_metadata(edit):
    """A pickle stores a value once, however many entries `edit` gives it to."""
    save_dcp({"w": torch.ones(1)}, "in")
    with edited_metadata("in") as metadata:
        entry = metadata.state_dict_metadata["w"]
        ((index, place),) = metadata.storage_data.items()
        names = [str(number) for number in range(5000)]
        metadata.state_dict_metadata = dict.fromkeys(names, entry)
        metadata.storage_data = {replace(index, fqn=name): place for name in names}
        edit(metadata, entry, names)


def share_chunks(_metadata, entry, _names):
    entry.chunks *= 10**5


def share_shape(_metadata, entry, _names):
    entry.chunks = [replace(entry.chunks[0], offsets=(0,) * 10**5, sizes=(0,) * 10**5)] * 4


def share_path(metadata, _entry, names):
    metadata.planner_data = dict.fromkeys(names, ("k" * 10**5,) * 60)


BOMBS = {
    "shared chunks": lambda: repeating_metadata(share_chunks),
    "shared shape": lambda: repeating_metadata(share_shape),
    "shared path": lambda: repeating_metadata(share_path),
    "nested pickle": lambda: save_pickle(
        b"}" + text(b"w") + SCALAR + b"s" + text(b"x") + b")" + b"\x85" * 10**6 + b"s"
    ),
    "doubling memo": lambda: save_pickle(b"}" + text(b"w") + SCALAR + b"2\x86" * 60 + b"s"),
    "repeated key": lambda: save_pickle(
        b"}" + text(b"k" * 10**6) + b"(" + SCALAR + b"2" * 10**5 + b"ts"
    ),
    "repeated pairs": lambda: save_pickle(
        b"ccollections\nOrderedDict\nq\0(NN\x86" + b"2" * 10**5 + b"t\x85q\1" + b"h\0h\1R" * 10**5
    ),
    "repeated global": lambda: save_pickle(text(b"m" * 10**6) + b"q\0" + b"h\0h\0\x93" * 10**5),
    "far memo": lambda: save_pickle(b"}r\xff\xff\xff\x7f"),
    "rank": lambda: save_pickle(
        b"}" + text(b"w") + TENSOR % ((b"(" + b"K\1" * 10**5 + b"t",) * 2) + b"s"
    ),
    "deflate": lambda: save_pickle(b"N" * (200 << 20), zipfile.ZIP_DEFLATED),
    "zstd": zstd_bomb,
    "broadcast": lambda: save_expanded("in", 1 << 50),
    "header size": huge_header,
    "nested header": lambda: save_header(b'{"w":' + b"[" * 10**6),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_without_the_time_or_memory_that_it_asks_for(reshard, bomb):
    BOMBS[bomb]()
    limited = reshard.limited(f"-v {1 << 20}")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = limited.run("convert", "in", "out", "--to", "dcp")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert (result.returncode, names_in(".")) == (2, ["in"]), result.stderr
    assert "error: in" in result.stderr
    assert "out of memory" not in result.stderr
    # Work that the limit cuts short would take minutes.
    assert after.ru_utime - before.ru_utime < 5
    for args in (["verify"], ["inspect", "--digest"], ["diff", "in"]):
        result = limited.run(*args, "in")
        assert result.returncode in (0, 1, 2)
        assert "out of memory" not in result.stderr


EVIL = ["../../escaped", "/escaped", "a\x1b[2Jb\x9b0m", "line\nerror: forged", "\u202egnp", "a\0b"]


def test_names_stay_text(reshard):
    Path("run").mkdir()
    torch.save({name: torch.full([4], torch.nan) for name in EVIL}, "run/a.pt")
    save_file({name: torch.ones(4) for name in EVIL[::2]}, "run/b.safetensors")
    lines = [
        "inspect a.pt --tensors --map --digest",
        "verify a.pt",
        "diff a.pt b.safetensors",
        "merge a.pt out0 --exclude *a* --max-shard-size 1",
    ]
    targets = "hf", "dcp", "fsdp", "megatron --names te", "modelscope", "deepspeed --zero-stage 3"
    lines += [f"convert a.pt out{n} --verify --to {to}" for n, to in enumerate(targets, 1)]
    for line in lines:
        for options in ([], ["--json"]):
            result = reshard.run(*line.split(), *options, cwd="run")
            shown = result.stdout + result.stderr
            assert not set(shown) & set("\x1b\x9b\u202e\0"), line
            assert "\nerror: forged" not in shown
    assert names_in(".") == ["run"]
    assert not Path("/escaped").exists()
    assert not [path for path in Path("run").rglob("*") if "escaped" in path.name]
    found = json.loads(reshard.run("verify", "run/a.pt", "--json").stdout)["problems"]
    assert sorted(problem["tensor"] for problem in found) == sorted(EVIL)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


def test_inspect_lists_what_a_framework_would_call(reshard, cases):
    torch.save({"model": random_weights(), "note": Payload()}, "in.pt")
    assert reshard.json("inspect", "in.pt")["unknown_globals"] == {"posix.mkdir": "in.pt"}
    assert "posix.mkdir" in reshard("inspect", "in.pt").stdout
    reshard("convert", "in.pt", "carried", "--to", "dcp")
    assert list(reshard.json("inspect", "carried")["unknown_globals"]) == ["posix.mkdir"]

    # A call whose result is dropped leaves no trace in the tree.
    save_dcp(random_weights(), "dcp")
    metadata = Path("dcp/.metadata")
    metadata.write_bytes(b"cposix\nmkdir\n" + text(b"it-ran") + b"\x85R0" + metadata.read_bytes())
    # Debian 12's Python pickles an enum as a call of getattr.
    found = reshard.json("inspect", "dcp")["unknown_globals"].keys() - {"builtins.getattr"}
    assert found == {"posix.mkdir"}

    torch.save(Payload(), cases.copy(TRAINER, "run", inner="checkpoint-3") / "scheduler.pt")
    assert reshard.json("inspect", "run")["unknown_globals"]["posix.mkdir"] == "run/scheduler.pt"
    assert not Path("it-ran").exists()


def test_ordinary_checkpoints_raise_no_alarm(reshard, cases):
    found = set()
    for case in list_cases():
        if case.parts and case.name != "torch/pickle-with-call":
            args = case.description["path"], *case.description.get("args", [])
            result = reshard("inspect", *args, "--json", cwd=cases.folder / case.name)
            found |= json.loads(result.stdout)["unknown_globals"].keys()
    # ShardedTensor names a nested class through getattr, which could reach anything.
    assert {name for name in found if not name.startswith("__main__.")} == {"__builtin__.getattr"}
