"""--dtype, bit for bit against PyTorch."""

import functools

import pytest
import torch

from checks import assert_same_tensors, bytes_of, read_file
from command.inputs import SHARDED

NARROW = [
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
]
FLOATING = ["float64", "float32", *NARROW]
BITS_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def every_value(dtype):
    return torch.arange(256**dtype.itemsize).to(BITS_OF_WIDTH[dtype.itemsize]).view(dtype)


def random_bits(dtype, count):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return data.view(dtype)


def with_neighbours(values):
    infinity = torch.full_like(values, torch.inf)
    return torch.cat([values.nextafter(-infinity), values, values.nextafter(infinity)])


def with_midpoints(values):
    """In float64, with the point halfway to zero and the one where overflow begins."""
    values = values.double().abs()
    values = torch.cat([values.new_zeros(1), values[values.isfinite()]]).unique()
    beyond = torch.stack([2 * values[-1] - values[-2], 2 * values[-1]])
    values = torch.cat([values, beyond])
    points = torch.cat([values, (values[:-1] + values[1:]) / 2])
    return torch.cat([points, -points])


@functools.cache
def samples(name):
    dtype = getattr(torch, name)
    if name in NARROW:
        return every_value(dtype)
    edges = torch.cat([with_midpoints(every_value(getattr(torch, other))) for other in NARROW])
    edges = with_neighbours(edges.unique().float())
    if dtype == torch.float64:
        # PyTorch rounds to float32 first, so that type's midpoints beside each edge matter too.
        extremes = torch.tensor([torch.finfo(torch.float32).max, 1e-45])
        edges = with_neighbours(with_midpoints(torch.cat([edges, with_neighbours(extremes)])))
    specials = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0], dtype=dtype)
    return torch.cat([edges, specials, random_bits(dtype, 50_001)])


def overflows(values, dtype):
    """Where a finite value rounds to more than the type can hold."""
    if dtype == torch.float8_e4m3fn:
        # PyTorch saturates. 464 lies halfway between the largest value and the next that would be.
        return values.double().isfinite() & (values.float().abs() > 464)
    return values.double().isfinite() & ~values.to(dtype).double().isfinite()


@pytest.mark.parametrize("target", FLOATING)
@pytest.mark.parametrize("source", FLOATING)
def test_every_value_and_rounding_edge_is_cast_as_pytorch_does(reshard, source, target):
    values = samples(source)
    values = values[~overflows(values, getattr(torch, target))]
    torch.save({"weight": values}, "in.pt")
    got = reshard.merged("in.pt", "--dtype", target, "--format", "torch")["weight"]
    want = values.to(getattr(torch, target))
    assert (got.dtype, got.shape) == (want.dtype, want.shape)

    bits = BITS_OF_WIDTH[want.dtype.itemsize]
    both_nan = got.double().isnan() & want.double().isnan()
    wrong = ((got.view(bits) != want.view(bits)) & ~both_nan).nonzero().flatten()[:5]
    assert [[part.double()[i].item() for part in (values, got, want)] for i in wrong] == []


def test_a_cast_to_the_same_type_keeps_the_bits_of_nans(reshard):
    tensors = {"weight": every_value(torch.bfloat16)}
    torch.save(tensors, "in.pt")
    assert_same_tensors(reshard.merged("in.pt", "--dtype", "bf16"), tensors)


def test_only_floating_tensors_are_cast(reshard):
    others = {
        "ids": torch.tensor([2**40 + 1, -3]),
        "mask": torch.tensor([True, False]),
        "phase": torch.randn(3, dtype=torch.complex64),
    }
    floats = {"weight": torch.randn(3, 4).t(), "scale": torch.randn(()), "none": torch.randn(0, 2)}
    torch.save(floats | others, "in.pt")
    want = {name: tensor.half() for name, tensor in floats.items()} | others
    assert_same_tensors(reshard.merged("in.pt", "--dtype", "fp16"), want)


def test_the_optimizer_is_cast_but_for_its_step(reshard, cases):
    got = reshard.merged(cases.input(SHARDED), "--part", "optimizer", "--dtype-of", "*=bf16")
    slots = cases.expected(SHARDED, "optimizer")
    steps = {name.rpartition(".")[0] + ".step": torch.tensor(3.0) for name in slots}
    assert_same_tensors(got, {name: slot.bfloat16() for name, slot in slots.items()} | steps)


def test_tied_weights_stay_tied_through_a_cast(reshard):
    weight = torch.randn(8, 4)
    torch.save({"embed.weight": weight, "head.weight": weight}, "in.pt")
    reshard("merge", "in.pt", "out.pt", "--dtype", "bf16")
    got = read_file("out.pt")
    assert got["embed.weight"].data_ptr() == got["head.weight"].data_ptr()
    assert torch.equal(bytes_of(got["head.weight"]), bytes_of(weight.bfloat16()))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float32", "float16"),
        ("float32", "bfloat16"),
        ("bfloat16", "float16"),
        ("float64", "float32"),
        ("float16", "float8_e5m2"),
    ],
)
def test_the_smallest_value_that_overflows_is_refused(reshard, source, target):
    values = samples(source)
    too_large = values[overflows(values, getattr(torch, target))]
    torch.save({"wild.weight": -too_large.abs().min(), "tame.weight": torch.ones(3)}, "in.pt")
    reshard.refuses("merge", "in.pt", "out", "--dtype", target, saying=["'wild.weight'", target])


def test_what_was_not_finite_before_is_no_overflow(reshard):
    weights = {"mask": torch.tensor([65519.0, torch.inf, -torch.inf])}
    torch.save(weights, "in.pt")
    assert_same_tensors(
        reshard.merged("in.pt", "--dtype", "fp16"), {"mask": weights["mask"].half()}
    )


@pytest.mark.parametrize("name", ["int8", "bool", "bf17"])
def test_a_target_that_is_not_floating_is_refused(reshard, cases, name):
    reshard.refuses("merge", cases.input(SHARDED), "out", "--dtype", name, saying=["--dtype", name])
