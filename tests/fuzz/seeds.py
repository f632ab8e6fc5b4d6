"""Fills a folder for each fuzzer with small files from the test cases. Needs only Python."""

import hashlib
import io
import json
import re
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
LARGEST = 16384
#: The end of an input of the target `item`, which is no part of the item.
FILLER = bytes(range(1, 17))
RULES = b"""{"version": 1, "tensor_ranks": 2, "unmatched": ["a"], "rules": [
  {"match": ["*.linear_fc1.*", "[a-c]?"], "axis": 0, "sections": 2},
  {"match": "*qkv*", "axis": 1, "sections": [4, 1, 1]},
  {"match": "embed*", "axis": 0, "vocabulary": true},
  {"match": "*", "replicated": true}]}"""
YAML = b"""sizes: &sizes {num_layers: 2, hidden_size: 8, num_attention_heads: 2}
model:
  <<: *sizes
  _target_: megatron.bridge.models.gemma.Gemma3ModelProvider
  interleaved_attn_pattern: [5, 1]
  window_size: 4
  rotary_base: [1.0e+4, !!int 100]
  gated_linear_unit: yes
  'note': |
    text
"""
INT4 = {"num_bits": 4, "type": "int", "group_size": 16, "symmetric": False}
FP8 = {"num_bits": 8, "type": "float", "block_structure": [16, 16]}
NF4 = {"shape": [32, 32], "blocksize": 64}
CONFIGS = [
    {
        "peft_type": "LORA",
        "r": 4,
        "lora_alpha": 8,
        "rank_pattern": {r"layers\.[0-3]{1,2}\..*(q|v)_proj": 2, "q_proj": 8},
        "alpha_pattern": {r"^model\.\w+?.\d+(?:.self_attn)*.q_proj$": 1.5},
        "target_modules": ".*(embed_tokens|q_proj)",
        "target_parameters": ["experts.down_proj"],
        "modules_to_save": ["score"],
        "trainable_token_indices": {"embed_tokens": [1, 2]},
        "ensure_weight_tying": True,
        "init_lora_weights": "gaussian",
    },
    {"quant_method": "fp8", "weight_block_size": [16, 16]},
    {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": INT4}}},
    {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": FP8}}},
    NF4,
    NF4 | {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.5},
]
TEXTS = [
    b"model.*.q_proj.*\nlayers.*.wq.*\nmodel.layers.10.attn.q_proj.weight",
    b"*.[a-c0-9]?\\*[!x]*\n1.5 GiB\nlayers.a1*y.weight",
    rb"^layers\.1.q_proj$" b"\n\nlayers.1.q_proj",
    rb"(?!.*x)\d{1,2}\.([a-q]_|v)+proj" b"\n\nlayers.10.q_proj",
    b"mp_rank_#_#\nmp_rank_00_002\nmp_rank_00_010",
    "global_step10\r\n".encode("utf-16"),
]

Seeds = Iterator[tuple[str, bytes]]


def without_crcs(archive: bytes) -> bytes:
    """A CRC of zero is not checked, so the fuzzer can change what the records hold."""
    return re.sub(rb"(PK\x01\x02.{12}).{4}", rb"\1" + bytes(4), archive, flags=re.S)


def seeds_in(name: str, data: bytes) -> Seeds:
    if name.endswith(".metadata"):
        yield "metadata", data
    elif name.endswith(".distcp"):
        if item := re.match(rb"PK\x03\x04.*?PK\x05\x06.{18}", data[:LARGEST], re.S):
            yield from (("item", one + FILLER) for one in (item[0], without_crcs(item[0])))
    elif name.endswith(".yaml"):
        yield "yaml", data[:LARGEST]
        # Most of the file is settings that are off, or that say nothing about the model.
        yield "yaml", re.sub(rb"(?m)^ +\w+: (null|false)\n", b"", data)[:LARGEST]
    elif name.endswith("config.json"):
        yield "config", data
    elif name.endswith((".safetensors", ".pt", ".pth", ".bin")):
        yield "tensor_file", data
        # Not for the legacy format, or for a zip without CRCs.
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
            pickles = [one for one in archive.namelist() if one.endswith("/data.pkl")]
            yield from (("tensor_file", archive.read(one)) for one in pickles)


def all_seeds() -> Seeds:
    yield "config", RULES
    yield "yaml", YAML
    yield from (("config", json.dumps(config).encode()) for config in CONFIGS)
    yield from (("text", text) for text in TEXTS)
    for path in REPOSITORY.glob("examples/**/*config.json"):
        yield "config", path.read_bytes()
    for path in REPOSITORY.glob("tests/cases/*.tar.xz"):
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
