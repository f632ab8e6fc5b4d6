"""`distributed=True`, on real gloo ranks."""

import pytest
import torch

import reshard
from checks import REPOSITORY
from recipes.ranks import launch
from scale import group_jobs


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    sizes = [6, 5, 4, 3, 2, 1]
    for name in ("sound.pt", "later.pt"):
        torch.save({f"w{size}": torch.randn(size << 16) for size in sizes}, tmp_path / name)
    torch.save({"weight": torch.randn(3 << 20)}, tmp_path / "one.pt")
    flipped = bytearray((tmp_path / "one.pt").read_bytes())
    flipped[len(flipped) // 8 * 4] ^= 1
    (tmp_path / "flipped.pt").write_bytes(flipped)
    torch.save(
        {"bias": torch.full((8,), 0x61, dtype=torch.uint8)}, small := tmp_path / "flipped-small.pt"
    )
    small.write_bytes(small.read_bytes().replace(b"a" * 8, b"b" * 8))
    return tmp_path


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_format_comes_out_as_from_one_process(folder, cases, ranks):
    llama, zero = REPOSITORY / "examples/llama-fsdp", cases.input("deepspeed/zero2-dp4-bf16")
    jobs = [
        ("merge", llama, {"max_shard_size": "10KB", "format": "torch"}),
        ("merge", zero, {"part": "master", "dtype": "float8_e5m2", "max_shard_size": "10KB"}),
        ("convert", llama, {"dp": 5}),
        ("convert", llama, {"to": "hf", "max_shard_size": "10KB"}),
        ("convert", llama, {"to": "megatron", "tp": 2, "pp": 2, "optimizer": False, "names": "te"}),
        ("convert", llama, {"to": "megatron-dist", "optimizer": False, "names": "te"}),
        ("convert", zero, {"dp": 4, "zero_stage": 3}),
        ("convert", zero, {"to": "fsdp-full"}),
    ]
    launch(group_jobs.run_in, ranks, folder=folder, job=group_jobs.share_jobs, jobs=jobs)


@pytest.mark.parametrize(
    "job", ["balance_by_bytes", "check_records_that_no_rank_reads_whole", "fail_together"]
)
def test_three_ranks(folder, job):
    launch(group_jobs.run_in, 3, folder=folder, job=getattr(group_jobs, job))


def test_it_needs_a_process_group(folder):
    with pytest.raises(reshard.UsageError, match="init_process_group"):
        reshard.merge(folder / "sound.pt", folder / "out", distributed=True)
