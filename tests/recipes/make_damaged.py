"""Damaged copies of good cases, each of which a reader must refuse. Needs only Python."""

import argparse
import json
import shutil
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ZIP_LOCAL_SIGNATURE = b"PK\3\4"
# The fixed part of a local header, which ends with the lengths of the name and the extra field.
ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


def truncate(file, keep):
    data = file.read_bytes()
    file.write_bytes(data[: int(len(data) * keep)])


def replace_with_lfs_pointer(file):
    size = file.stat().st_size
    file.write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize {size}\n"
    )


def replace_with_sibling(file, name):
    shutil.copyfile(file.with_name(name), file)


def replace_bytes(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new))


def flip_storage_bit(file):
    """Flips a bit in the file's first storage record, where only the CRC can tell."""
    data = bytearray(file.read_bytes())
    header = data.rindex(ZIP_LOCAL_SIGNATURE, 0, data.index(b"/data/0"))
    storage = header + ZIP_LOCAL_HEADER.size + sum(ZIP_LOCAL_HEADER.unpack_from(data, header))
    data[storage + 1] ^= 0x10
    file.write_bytes(data)


def shorten_storage(file):
    """Leaves a well-formed zip whose first storage is shorter than the pickle says."""
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, data[: len(data) // 2] if name.endswith("/data/0") else data)


@dataclass(frozen=True)
class DamagedCase:
    about: str
    # The good case as family/name, and the file to damage under its input/.
    source: str
    file: str
    damage: Callable[[Path], None]
    # Words that the error must have.
    refuse: list[str]


def make_case(corpus, name, case):
    source = corpus / case.source
    description = json.loads((source / "case.json").read_text())
    description.pop("needs", None)
    description |= {"about": case.about, "real": False, "refuse": case.refuse}
    folder = source.with_name(name)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source / "input", folder / "input")
    case.damage(folder / "input" / case.file)
    (folder / "case.json").write_text(json.dumps(description, indent=2) + "\n")


CASES = {
    "bad-missing-distcp": DamagedCase(
        "The second rank's file was never copied from its node.",
        source="fsdp/tiny-fsdp1-sharded",
        file="pytorch_model_fsdp_0/__1_0.distcp",
        damage=Path.unlink,
        refuse=["__1_0.distcp"],
    ),
    "bad-truncated-distcp": DamagedCase(
        "A data file ends early.",
        source="fsdp/tiny-fsdp1-sharded",
        file="pytorch_model_fsdp_0/__1_0.distcp",
        damage=partial(truncate, keep=0.6),
        refuse=["__1_0.distcp"],
    ),
    "bad-missing-metadata": DamagedCase(
        "The hidden .metadata was left behind by `cp *`.",
        source="fsdp/tiny-fsdp1-sharded",
        file="pytorch_model_fsdp_0/.metadata",
        damage=Path.unlink,
        refuse=[".metadata"],
    ),
    "bad-truncated-metadata": DamagedCase(
        "The .metadata pickle ends early.",
        source="fsdp/tiny-fsdp1-sharded",
        file="pytorch_model_fsdp_0/.metadata",
        damage=partial(truncate, keep=0.5),
        refuse=[".metadata"],
    ),
    "bad-lfs-distcp": DamagedCase(
        "A Git LFS pointer stands in place of a data file.",
        source="fsdp/tiny-fsdp1-sharded",
        file="pytorch_model_fsdp_0/__0_0.distcp",
        damage=replace_with_lfs_pointer,
        refuse=["__0_0.distcp", "lfs"],
    ),
    "bad-flipped-bit": DamagedCase(
        "One bit of tensor data is flipped.",
        source="fsdp/tiny-fsdp1-sharded",
        file="pytorch_model_fsdp_0/__1_0.distcp",
        damage=flip_storage_bit,
        refuse=["__1_0.distcp", "crc"],
    ),
    "bad-path-escape": DamagedCase(
        "The .metadata names a file outside its folder.",
        source="fsdp/tiny-fsdp1-sharded",
        file="pytorch_model_fsdp_0/.metadata",
        damage=partial(replace_bytes, old=b"__1_0.distcp", new=b"../_0.distcp"),
        refuse=["../_0.distcp"],
    ),
    "bad-missing-rank-metadata": DamagedCase(
        "__1_0.distcp is there but its metadata is not, so half of each tensor is unaccounted for.",
        source="fsdp/dcp-rank-metadata-w2",
        file="__1.metadata",
        damage=Path.unlink,
        refuse=["__1.metadata"],
    ),
    "bad-missing-rank-file": DamagedCase(
        "The last of three per-rank files is missing.",
        source="fsdp/ranks-shardedtensor-w3",
        file="model_world_size_3_rank_2.pt",
        damage=Path.unlink,
        refuse=["model_world_size_3_rank_2.pt"],
    ),
    "bad-duplicate-rank-file": DamagedCase(
        "Rank 1's file is a copy of rank 0's; its mesh coordinate gives it away.",
        source="fsdp/ranks-accelerate-no-dcp-w2",
        file="pytorch_model_fsdp_0_rank1.bin",
        damage=partial(replace_with_sibling, name="pytorch_model_fsdp_0_rank0.bin"),
        refuse=["rank1.bin"],
    ),
    "bad-missing-hf-shard": DamagedCase(
        "The middle rank's safetensors file is missing, which leaves a hole in the tensors.",
        source="fsdp/dcp-hf-safetensors-w3",
        file="shard-00002-model-00001-of-00001.safetensors",
        damage=Path.unlink,
        refuse=["shard-00002"],
    ),
    "bad-truncated": DamagedCase(
        "An interrupted download: no central directory.",
        source="torch/plain",
        file="model.pt",
        damage=partial(truncate, keep=0.7),
        refuse=["model.pt"],
    ),
    "bad-lfs": DamagedCase(
        "A Git LFS pointer stands in place of the file.",
        source="torch/plain",
        file="model.pt",
        damage=replace_with_lfs_pointer,
        refuse=["model.pt", "lfs"],
    ),
    "bad-flipped": DamagedCase(
        "One bit of tensor data is flipped.",
        source="torch/tied-bf16",
        file="model.pt",
        damage=flip_storage_bit,
        refuse=["model.pt", "crc"],
    ),
    "bad-short-storage": DamagedCase(
        "A storage record is shorter than its tensor.",
        source="torch/tied-bf16",
        file="model.pt",
        damage=shorten_storage,
        refuse=["model.pt"],
    ),
    "bad-missing-shard": DamagedCase(
        "The index names a file that is not there.",
        source="torch/hf-bin-sharded",
        file="pytorch_model-00003-of-00004.bin",
        damage=Path.unlink,
        refuse=["pytorch_model-00003-of-00004.bin"],
    ),
    "bad-truncated-safetensors": DamagedCase(
        "A shard is shorter than its header says.",
        source="torch/hf-safetensors-sharded",
        file="model-00002-of-00002.safetensors",
        damage=partial(truncate, keep=0.9),
        refuse=["model-00002-of-00002.safetensors"],
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="cases: " + ", ".join(CASES))
    parser.add_argument("corpus", type=Path, metavar="CORPUS", help="holds fsdp/ and torch/")
    parser.add_argument("names", nargs="*", default=[], metavar="CASE", help="default: all")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in args.names or CASES:
        make_case(args.corpus, name, CASES[name])


if __name__ == "__main__":
    main()
