"""Checkpoints that one process can write, and ways to damage them."""

import pickle
import warnings
import zipfile
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from recipes.make_damaged import ZIP_LOCAL_HEADER

# Cases from the archives that many tests start from.
SHARDED = "fsdp/tiny-fsdp2-sharded"
TRAINER = "fsdp/trainer-llama-tied-fsdp2"
HF_SHARDS = "torch/hf-safetensors-sharded"


def random_weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{layer}.{kind}": torch.randn(shape, generator=generator)
        for layer in ("encoder.0", "encoder.1", "head")
        for kind, shape in (("weight", (6, 5)), ("bias", (6,)))
    }


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def save_dcp(tree, folder, **writer_options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        writer = dcp.FileSystemWriter(folder, sync_files=False, **writer_options)
        dcp.save(tree, storage_writer=writer, no_dist=True)


def save_expanded(path, size_bytes):
    """A tiny file whose one tensor, through a stride of 0, is as large as asked."""
    torch.save({"weight": torch.randn(1024).expand(size_bytes // 4096, 1024)}, path)


@contextmanager
def edited_metadata(folder):
    """Yields a DCP's metadata as torch's own objects, and then writes them back."""
    metadata = dcp.FileSystemReader(folder).read_metadata()
    yield metadata
    Path(folder, ".metadata").write_bytes(pickle.dumps(metadata))


def zero_items(folder, is_chosen):
    """Overwrites the DCP items whose keys are chosen, headers and all."""
    places = dcp.FileSystemReader(folder).read_metadata().storage_data
    chosen = [place for index, place in places.items() if is_chosen(index.fqn)]
    assert chosen
    for place in chosen:
        with Path(folder, place.relative_path).open("r+b") as file:
            file.seek(place.offset)
            file.write(bytes(place.length))


def flip_bit_of(path, tensor, at_byte=0):
    """Finds the tensor's bytes in the file, and flips a bit where only a CRC can tell."""
    data = bytearray(Path(path).read_bytes())
    data[data.index(tensor.numpy().tobytes()) + at_byte] ^= 1
    Path(path).write_bytes(data)


def flip_bit_of_record(path, suffix, at_byte):
    """Flips a bit in a zip record as it is stored, compressed or not."""
    with zipfile.ZipFile(path) as archive:
        (header,) = (i.header_offset for i in archive.infolist() if i.filename.endswith(suffix))
    data = bytearray(Path(path).read_bytes())
    start = header + ZIP_LOCAL_HEADER.size + sum(ZIP_LOCAL_HEADER.unpack_from(data, header))
    data[start + at_byte] ^= 1
    Path(path).write_bytes(data)


def deflate(source, target):
    with (
        zipfile.ZipFile(source) as stored,
        zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
