"""Python's keywords come from the table of options, and its errors spell options as keywords."""

import ast
import runpy
from pathlib import Path

import pytest

import reshard as package
from checks import REPOSITORY, bytes_of

RUN = REPOSITORY / "examples" / "llama-fsdp"


def test_the_stubs_are_those_of_the_table():
    fresh = runpy.run_path(str(REPOSITORY / "scripts" / "write_stubs.py"))["stubs"]()
    stored = (REPOSITORY / "python" / "reshard" / "_keywords.pyi").read_text()
    assert ast.dump(ast.parse(stored)) == ast.dump(ast.parse(fresh)), "run `make stubs`"


def test_each_interface_spells_an_option_in_its_own_way(reshard):
    reshard.refuses(
        "convert", RUN, "out", "--to", "megatron", "--no-optimizer", saying=["--names local"]
    )
    with pytest.raises(package.AmbiguousError) as raised:
        package.convert(RUN, "out", to="megatron", optimizer=False)
    assert 'names="local"' in raised.value.hint.replace("'", '"')
    assert "--names" not in str(raised.value)
    assert set(raised.value.options) == {"names"}


def test_an_error_tells_its_file_and_its_cause(reshard):
    reshard("convert", RUN, "out", "--to", "dcp", "--dp", 2)
    largest = max(reshard.merged("out").values(), key=lambda tensor: tensor.numel())
    file = Path("out/__1_0.distcp")
    data = bytearray(file.read_bytes())
    data[data.index(bytes(bytes_of(largest)[-64:]))] ^= 1
    file.write_bytes(data)
    with pytest.raises(package.DamagedError) as raised:
        package.merge("out", "merged")
    assert (raised.value.file, raised.value.cause) == (str(file), "checksum")


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="lik"):
        package.convert(RUN, "out", lik="base")
