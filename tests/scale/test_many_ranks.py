"""More rank files than may be open at once. The benchmark has the same checkpoints at full size."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from bench import check_deepspeed, plain_megatron, save_many
from checks import REPOSITORY, assert_same_tensors, read_tensors

RANKS, TENSORS = 150, 40
FEW_FILES = "-n 64"


def saved(saver, *sizes):
    torch.manual_seed(0)
    Path("in").mkdir()
    return saver(Path("in"), *sizes)


def tally(reshard, calls, *args, fault="none"):
    """How many of these calls the command makes, and the most that were delayed at once."""
    settings = {"FAULT_CALLS": calls, "FAULT_AT": "1+", "FAULT": fault, "FAULT_TALLY": "tally"}
    # So long that even a busy machine mostly waits.
    settings["FAULT_DELAY"] = "20"
    settings["LD_PRELOAD"] = str(REPOSITORY / "build" / "libfaults.so")
    reshard(*args, env=os.environ | settings)
    return tuple(map(int, Path("tally").read_text().split()))


def loaded_by_torch(folder, like):
    tree = {"model": {name: torch.empty_like(tensor) for name, tensor in like.items()}}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(tree, checkpoint_id=folder, no_dist=True)
    return tree["model"]


def test_a_dcp_merges_and_reshards(reshard):
    weights = saved(save_many.save_dcp, RANKS, TENSORS)
    assert_same_tensors(loaded_by_torch("in", weights), weights)
    limited = reshard.limited(FEW_FILES)
    assert_same_tensors(limited.merged("in"), weights)
    assert_same_tensors(limited.merged("in", "--format", "torch"), weights)
    limited("convert", "in", "out", "--dp", 75)
    assert_same_tensors(loaded_by_torch("out", weights), weights)
    assert limited.json("verify", "out")["checked_bytes"] == RANKS * TENSORS * 64 * 4


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("shares_sizes", [False, True])
def test_metadata_read_alike_however_the_pickle_shares_objects(reshard, protocol, shares_sizes):
    weights = saved(save_many.save_dcp, 30, 20)
    metadata = pickle.loads(Path("in/.metadata").read_bytes())
    for index in metadata.storage_data if shares_sizes else ():
        chunks = metadata.state_dict_metadata[index.fqn].chunks
        chunks[index.index].sizes = chunks[index.index // 2].sizes
        object.__setattr__(index, "offset", chunks[index.index].offsets)
    Path("in/.metadata").write_bytes(pickle.dumps(metadata, protocol))
    assert_same_tensors(reshard.merged("in"), weights)


def test_a_flipped_bit_among_many_small_chunks_is_found(reshard):
    weights = saved(save_many.save_dcp, RANKS, TENSORS)
    file, row = Path("in/__77_0.distcp"), weights["layers.2.block.3.weight"][77].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))
    reshard.refuses("merge", "in", "out", saying=["__77_0", "layers.2.block.3.weight", "CRC"])
    (problem,) = json.loads(reshard.run("verify", "in", "--json").stdout)["problems"]
    assert problem["kind"] == "checksum" and "layers.2.block.3.weight" in problem["message"]


def test_zero3_merges_and_reshards(reshard):
    weights = saved(save_many.save_zero3, RANKS, TENSORS)
    limited = reshard.limited(FEW_FILES)
    assert_same_tensors(limited.merged("in"), weights)
    limited("convert", "in", "out", "--dp", 77)

    files = [f"out/global_step1/zero_pp_rank_{r}_mp_rank_00_optim_states.pt" for r in range(77)]
    ranks = [check_deepspeed.load(file)["optimizer_state_dict"] for file in files]
    shapes = {name: weight.shape for name, weight in weights.items()}
    moments = [rank["optimizer_state_dict"]["state"][0]["exp_avg"] for rank in ranks]
    for flats, factor in (([rank["fp32_flat_groups"][0] for rank in ranks], 1), (moments, 0.5)):
        assert_same_tensors(
            dict(check_deepspeed.parameters_in(flats, shapes, stage=3)),
            {name: weight.flatten() * factor for name, weight in weights.items()},
        )


def test_megatron_at_tp_8_and_pp_16_merges_and_reshards(reshard):
    weights = saved(save_many.save_megatron_grid, 32)
    limited = reshard.limited(FEW_FILES)
    assert_same_tensors(limited.merged("in"), weights)
    limited("convert", "in", "out", "--tp", 4, "--pp", 32)
    assert_same_tensors(plain_megatron.load(Path("out"))[0], weights)


def test_a_moe_goes_to_expert_ranks_and_back(reshard):
    weights = saved(save_many.save_moe, 4, 96)
    limited = reshard.limited(FEW_FILES)
    limited("convert", "in", "ranks", "--to", "megatron", "--pp", 4, "--ep", 24, "--names", "local")
    limited("convert", "ranks", "back", "--to", "hf")
    assert_same_tensors(read_tensors("back"), weights)


@pytest.mark.parametrize("saver", [save_many.save_dcp, save_many.save_zero3])
def test_calls_grow_with_the_files_and_not_with_the_chunks(reshard, saver):
    saved(saver, RANKS, 100)
    limited = reshard.limited(FEW_FILES)
    for call in ("open", "pread"):
        calls, _ = tally(limited, call, "merge", "in", "out", "--force", "--threads", 2)
        assert RANKS < calls < 20 * RANKS
    for words in ("verify in", "diff in out", "inspect in --digest", "inspect in --map"):
        threads = [] if "--map" in words else ["--threads", 2]
        opens, _ = tally(limited, "open", *words.split(), *threads)
        assert RANKS < opens < 25 * RANKS, words


@pytest.mark.parametrize("saver", [save_many.save_dcp, save_many.save_zero3])
def test_rank_files_are_opened_side_by_side(reshard, saver):
    saved(saver, 400, 4)
    _, at_once = tally(reshard, "open", "merge", "in", "out", "--dry-run", fault="delay")
    assert at_once > min(len(os.sched_getaffinity(0)), 8)


def test_slow_storage_gets_more_reads_in_flight_unless_threads_are_given(reshard):
    weights = {"weight": torch.randn(16 << 20)}
    torch.save(weights, "in.pt")
    assert tally(reshard, "pread", "merge", "in.pt", "out", "--no-sync", fault="delay")[1] > 8
    assert_same_tensors(read_tensors("out"), weights)
    assert tally(reshard, "pread", "merge", "in.pt", "two", "--threads", 2, fault="delay")[1] == 2
