"""What each rank of test_nodes.py runs."""

import os
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

import reshard


def convert_on_own_node(folder, environment, outputs):
    """Each rank has a working folder of its own, in which `run` has only its node's files."""
    warnings.simplefilter("ignore")
    os.environ.update(environment)
    os.chdir(folder / f"node{dist.get_rank()}")
    for out in outputs:
        reshard.convert("run", out, dp=5, verify=True, distributed=True)
    assert reshard.verify("run", distributed=True)["ok"]
    if dist.get_rank() == 1:
        os.truncate("run/optimizer_0/__1_0.distcp", 100)
    with pytest.raises(reshard.DamagedError, match=r"__1_0.distcp"):
        reshard.convert("run", folder / "bad", dp=5, distributed=True)
    for name, words in {"trainer_state.json": "has step 1", "latest": "another file"}.items():
        Path("run", name).write_text(f'{{"global_step": {1 + dist.get_rank()}}}')
        with pytest.raises(reshard.DamagedError, match=words):
            reshard.merge("run", folder / "bad", distributed=True)
        Path("run", name).unlink()
