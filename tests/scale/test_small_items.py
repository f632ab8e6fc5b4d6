"""DCP tensors of many small chunks, whose items are read by comparing them with the first."""

import io
import itertools
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from checks import assert_same_tensors, read_tensors

ROWS, COLUMNS = [0, 4, 8, 12, 16, 19], [0, 4, 8, 12, 13]


def save_grid(stored_as=lambda chunk, rank: chunk.clone()):
    """Saves two matrices in 20 chunks each, as FSDP with tensor parallelism cuts them."""
    torch.manual_seed(0)
    weights = {"a": torch.randn(19, 13), "b": torch.randint(1 << 30, (19, 13), dtype=torch.int32)}
    entries = {
        name: dcp.TensorStorageMetadata(dcp.TensorProperties(weight.dtype), weight.shape, [])
        for name, weight in weights.items()
    }
    places = {}
    Path("in").mkdir()
    boxes = itertools.product(itertools.pairwise(COLUMNS), itertools.pairwise(ROWS))
    for rank, ((left, right), (top, bottom)) in enumerate(boxes):
        with open(f"in/__{rank}_0.distcp", "wb") as file:
            for name, weight in weights.items():
                chunk, origin = weight[top:bottom, left:right], torch.Size((top, left))
                entries[name].chunks.append(dcp.ChunkStorageMetadata(origin, chunk.shape))
                torch.save(stored_as(chunk, rank), item := io.BytesIO())
                place = _StorageInfo(Path(file.name).name, file.tell(), file.write(item.getvalue()))
                places[dcp.MetadataIndex(name, origin)] = place
    Path("in/.metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))
    return weights


def transposed(chunk):
    return chunk.T.contiguous().T


@pytest.mark.parametrize(
    "stored_as",
    [
        lambda chunk, rank: chunk.clone(),
        lambda chunk, rank: chunk,
        lambda chunk, rank: transposed(chunk) if rank % 2 else chunk.clone(),
        lambda chunk, rank: chunk.clone() if rank % 2 else transposed(chunk),
    ],
    ids=["dense", "views", "some-transposed", "first-transposed"],
)
def test_a_grid_of_chunks_is_read_however_they_are_stored(reshard, stored_as):
    weights = save_grid(stored_as)
    assert_same_tensors(reshard.merged("in"), weights)
    reshard("convert", "in", "rows", "--dp", 19, "--verify")
    assert_same_tensors(reshard.merged("rows"), weights)
    assert reshard.json("verify", "in")["unchecked_bytes"] == 0


def test_no_flipped_bit_in_an_item_gives_wrong_weights(reshard):
    weights = save_grid()
    file = Path("in/__6_0.distcp")
    sound, refusals = file.read_bytes(), 0
    for position in range(0, len(sound) // 2, 23):
        file.write_bytes(sound[:position] + bytes([sound[position] ^ 4]) + sound[position + 1 :])
        done = reshard.run("merge", "in", f"out{position}", "--no-sync")
        if done.returncode == 0:
            assert_same_tensors(read_tensors(f"out{position}"), weights)
        else:
            assert done.returncode == 2 and "__6_0.distcp" in done.stderr
            refusals += 1
    assert refusals > 10


@pytest.mark.parametrize("options", [[], ["--quick"]])
def test_verify_names_each_file_with_a_damaged_item(reshard, options):
    save_grid()
    for rank in (3, 11):
        file = Path(f"in/__{rank}_0.distcp")
        file.write_bytes(b"\0" + file.read_bytes()[1:])
    problems = json.dumps(json.loads(reshard.run("verify", "in", "--json", *options).stdout))
    assert "__3_0.distcp" in problems and "__11_0.distcp" in problems
