"""Runs the command, and reads and compares what it wrote with the real libraries."""

import json
import os
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch
from safetensors.torch import load_file

REPOSITORY = Path(__file__).resolve().parents[1]
ARCHIVES = sorted((REPOSITORY / "tests" / "cases").glob("*.tar.xz"))

PARTS = ("model", "master", "optimizer")

# Only a hang takes this long.
TIMEOUT_S = 300


def read_file(path):
    """One file as its users load it. torch.load checks no CRC, so zipfile does."""
    if Path(path).suffix == ".safetensors":
        return load_file(path)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    return torch.load(path, weights_only=True, mmap=True)


def read_tensors(path):
    """The tensors of one file, or of all the weight files in a folder."""
    path = Path(path)
    if not path.is_dir():
        return read_file(path)
    tensors = {}
    for file in sorted([*path.glob("*.safetensors"), *path.glob("*.bin")]):
        shard = read_file(file)
        assert not tensors.keys() & shard.keys()
        tensors |= shard
    return tensors


def bytes_of(tensor):
    """The values' bytes in row-major order, whatever the strides."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype)
    dense.copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8)


def assert_same_tensors(got, want):
    """Names, dtypes, shapes and bits, so a NaN equals itself and -0.0 differs from 0.0."""
    assert want, "there is nothing to compare with"
    assert sorted(got) == sorted(want)
    for name, tensor in want.items():
        assert (name, got[name].dtype, got[name].shape) == (name, tensor.dtype, tensor.shape)
        is_equal = torch.equal(bytes_of(got[name]), bytes_of(tensor))
        assert is_equal, f"wrong values in {name}"


def without_steps(state):
    """The right answers hold an optimizer's slots, but not its counters."""
    return {name: tensor for name, tensor in state.items() if not name.endswith(".step")}


def names_in(folder):
    return sorted(os.listdir(folder))


def snapshot(folder="."):
    """Everything below `folder`, hidden files and empty folders included."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


@dataclass(frozen=True)
class Command:
    executable: Path
    # Arguments of the shell's ulimit, such as "-n 64".
    limit: str | None = None

    def __call__(self, *args, **options):
        """Runs a command that must succeed."""
        result = self.run(*args, **options)
        assert result.returncode == 0, result.stderr
        return result

    def limited(self, limit):
        return Command(self.executable, limit)

    def command_line(self, *args):
        shell = ["sh", "-c", f'ulimit {self.limit} && exec "$@"', "sh"] if self.limit else []
        return [*shell, str(self.executable), *map(str, args)]

    def run(self, *args, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.run(
            self.command_line(*args), encoding="utf-8", timeout=TIMEOUT_S, **streams | options
        )

    def json(self, *args):
        return json.loads(self(*args, "--json").stdout)

    def merged(self, checkpoint, *args, **options):
        """The tensors that `merge` writes to a new folder."""
        with tempfile.TemporaryDirectory() as out:
            self("merge", checkpoint, out, *args, **options)
            return read_tensors(out)

    def refuses(self, *args, saying):
        """Must exit 2, say these words in any case, and leave the current folder as it was."""
        before = snapshot()
        result = self.run(*args)
        assert result.returncode == 2, result.stdout + result.stderr
        _, marker, error = result.stderr.partition("error: ")
        assert marker, result.stderr
        assert not [word for word in saying if word.lower() not in error.lower()], error
        after = snapshot()
        assert sorted(after) == sorted(before)
        assert not [name for name in before if after[name] != before[name]]
        return error


def _completed(masters, weights):
    """Master weights come with the frozen weights and the buffers, which have no other copy."""
    # A DeepSpeed pipeline trains "<layer>.<key>" as "tied_modules.<tie>.<key>" if it is tied.
    tied = {n.split(".", 2)[2]: t for n, t in masters.items() if n.startswith("tied_modules.")}
    return {n: tied.get(n.partition(".")[2], t) for n, t in weights.items()} | masters


@dataclass(frozen=True)
class Cases:
    """Case folders, named as `family/case`. cases/README.md describes what they hold."""

    folder: Path

    def input(self, name):
        return self.folder / name / "input"

    def expected(self, name, part="model"):
        tensors = load_file(self.folder / name / "expected" / f"{part}.safetensors")
        return _completed(tensors, self.expected(name)) if part == "master" else tensors

    def description(self, name):
        return json.loads((self.folder / name / "case.json").read_text())

    def hf(self, name):
        return self.folder / name / "expected" / "hf"

    def copy(self, name, to, inner="."):
        """A copy of the case's input, or of one folder in it, that the test may change."""
        return Path(shutil.copytree(self.input(name) / inner, to))


@dataclass(frozen=True)
class Listing:
    name: str
    description: dict
    # The parts that have a right answer.
    parts: list[str]
    # Whether expected/hf has the model as transformers names it.
    has_hf: bool


def list_cases():
    """Reads the archives without unpacking them, to parametrize tests."""
    listings = []
    # Only the tests of their layouts use these.
    for path in (one for one in ARCHIVES if not one.name.startswith("modern")):
        with tarfile.open(path) as archive:
            files, descriptions = [], {}
            for member in archive:
                files.append(file := PurePosixPath(member.name))
                if file.name == "case.json":
                    descriptions[file.parent] = json.load(archive.extractfile(member))
        for case, description in descriptions.items():
            answers = {file.stem for file in files if file.parent == case / "expected"}
            parts = [part for part in PARTS if part in answers]
            listings.append(Listing(str(case), description, parts, "hf" in answers))
    return listings
