"""The format that CONTRIBUTING.md adds, in a command that the build makes with it."""

from pathlib import Path

import torch

from checks import REPOSITORY, Command, assert_same_tensors

RUN = REPOSITORY / "examples" / "llama-fsdp"


def test_the_page_shows_the_code_that_is_compiled():
    code = (REPOSITORY / "examples" / "acme" / "driver.h").read_text()
    assert f"```cpp\n{code}```" in (REPOSITORY / "CONTRIBUTING.md").read_text()


def test_one_file_and_one_line_give_it_every_verb(reshard):
    with_acme = Command(reshard.executable.with_name("reshard_acme"))
    reshard.refuses("convert", RUN, "out", "--to", "acme", saying=["acme"])
    with_acme("convert", RUN, "out", "--to", "acme", "--dtype", "bf16", "--verify")
    expected = reshard.merged(RUN, "--dtype", "bf16")
    assert_same_tensors(torch.load("out/weights.acme", weights_only=True), expected)
    assert Path("out/config.json").exists()

    assert with_acme.json("inspect", "out")["format"] == "acme"
    assert with_acme.json("verify", "out")["ok"]
    assert_same_tensors(with_acme.merged("out"), expected)
    with_acme("convert", "out", "sharded", "--to", "dcp", "--dp", 2)
    assert with_acme.json("diff", "out", "sharded")["equal"]
    with_acme.refuses("convert", RUN, "other", "--to", "acme", "--tp", 2, saying=["--tp"])
