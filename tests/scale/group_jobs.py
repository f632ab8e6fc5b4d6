"""What each rank of test_process_group.py runs."""

import os
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

import reshard
from checks import snapshot


def assert_no_output(folder):
    assert not [name for name in snapshot(folder) if not name.startswith(".reshard-staging-")]


def share_jobs(jobs):
    warnings.simplefilter("ignore")
    for number, (verb, checkpoint, options) in enumerate(jobs):
        job, together, alone = getattr(reshard, verb), f"together-{number}", f"alone-{number}"
        report = job(checkpoint, together, distributed=True, **options)
        assert all(Path(file["path"]).stat().st_size == file["bytes"] for file in report["files"])
        verdict = reshard.verify(together, distributed=True)
        if dist.get_rank() == number % dist.get_world_size():
            own = job(checkpoint, alone, **options)
            assert snapshot(together) == snapshot(alone), checkpoint
            assert report["overflows"] == own["overflows"]
            own_verdict = reshard.verify(together)
            assert verdict.pop("checked_bytes") >= own_verdict.pop("checked_bytes")
            assert verdict == own_verdict, (verdict, own_verdict)


def balance_by_bytes():
    totals, own = [None] * dist.get_world_size(), []
    report = reshard.merge(
        "sound.pt",
        "shards",
        max_shard_size=1,
        distributed=True,
        progress=lambda _, total: own.append(total),
    )
    dist.all_gather_object(totals, own[-1])
    assert sum(totals) == report["bytes"]
    assert max(totals) < 1.01 * min(totals)


def check_records_that_no_rank_reads_whole():
    report = reshard.convert("one.pt", "cut", to="dcp", dp=3, distributed=True)
    assert (report["checked_bytes"], report["unchecked_bytes"]) == (3 * 2**22, 0)
    with pytest.raises(reshard.DamagedError, match="CRC mismatch"):
        reshard.convert("flipped.pt", "bad", to="dcp", dp=3, distributed=True)
    assert_no_output("bad")
    verdict = reshard.verify("flipped.pt", distributed=True)
    assert [problem["kind"] for problem in verdict["problems"]] == ["checksum"]
    assert reshard.merge("flipped-small.pt", "unchecked", checksums=False, distributed=True)[
        "files"
    ]


def fail_together():
    is_odd_one = dist.get_rank() == 1

    def stop(done, total):
        if is_odd_one and done == total:
            raise KeyError("stopped")

    for checkpoint, options, error, words in [
        ("later.pt", {}, reshard.UsageError, "do not agree on the plan"),
        ("sound.pt", {"dtype": "bf16"}, reshard.UsageError, "do not agree on the plan"),
        ("sound.pt", {"dry_run": True}, reshard.UsageError, "do not agree on the plan"),
        ("sound.pt", {"dtype": "nonsense"}, reshard.UsageError, "nonsense"),
        ("absent.pt", {}, reshard.NotFoundError, "absent.pt"),
    ]:
        with pytest.raises(error, match=words):
            reshard.merge(
                checkpoint if is_odd_one else "sound.pt",
                "out",
                distributed=True,
                **options if is_odd_one else {},
            )
    for dp in (2, 64, 256, 1024):
        with pytest.raises(reshard.UsageError, match="do not agree on the plan"):
            own = "later.pt" if is_odd_one else "sound.pt"
            reshard.convert(own, "out", to="dcp", dp=dp, distributed=True)
    with pytest.raises(reshard.UsageError, match="do not agree on the list of files"):
        reshard.verify("later.pt" if is_odd_one else "sound.pt", distributed=True)
    with pytest.raises(reshard.NotFoundError, match="cannot see it"):
        reshard.merge("sound.pt", "elsewhere" if is_odd_one else "out", distributed=True)
    with pytest.raises(KeyError if is_odd_one else reshard.ReshardError, match="stopped"):
        reshard.merge("sound.pt", "out", max_shard_size=1, distributed=True, progress=stop)
    assert_no_output("out")
    dist.barrier()

    report = reshard.merge("sound.pt", "out", max_shard_size=1, resume=True, distributed=True)
    assert report["kept_files"] > 0
    assert reshard.diff("sound.pt", "out")["equal"]


def run_in(folder, job, **arguments):
    os.chdir(folder)
    job(**arguments)
