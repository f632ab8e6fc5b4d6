"""Fills a folder for each fuzzer with small files from the test cases. Needs only Python."""

import hashlib
import io
import sys
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

CASES = Path(__file__).resolve().parents[1] / "cases"
LARGEST = 16384
RULES = b"""{"version": 1, "tensor_ranks": 2, "unmatched": ["a"], "rules": [
  {"match": ["*.linear_fc1.*", "[a-c]?"], "axis": 0, "sections": 2},
  {"match": "*qkv*", "axis": 1, "sections": [4, 1, 1]},
  {"match": "embed*", "axis": 0, "vocabulary": true},
  {"match": "*", "replicated": true}]}"""


def seeds_in(name, data):
    if name.endswith(".metadata"):
        yield "metadata", data
    elif name.endswith(".yaml"):
        yield "yaml", data[:LARGEST]
    elif name.endswith(".safetensors"):
        yield "safetensors", data
    elif name.endswith((".pt", ".pth", ".bin")):
        yield "zip", data
        # Not for the legacy format, or for a zip without CRCs.
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
            pickles = [one for one in archive.namelist() if one.endswith("/data.pkl")]
            yield from (("pickle", archive.read(one)) for one in pickles)


def all_seeds():
    yield "rules", RULES
    for path in CASES.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and "/bad" not in member.name:
                    yield from seeds_in(member.name, archive.extractfile(member).read())


if __name__ == "__main__":
    for target, data in all_seeds():
        if len(data) <= LARGEST:
            folder = Path(sys.argv[1], target)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / hashlib.sha1(data).hexdigest()).write_bytes(data)
