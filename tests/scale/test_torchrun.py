"""`torchrun -m reshard`, with each node a torchrun of its own on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checks import REPOSITORY, TIMEOUT_S, names_in, snapshot

ZERO = "deepspeed/zero2-dp4-bf16"


def torchrun(*command_lines, faults=None):
    """One node for each command line. `faults` are the settings of faults.cc for the last."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "PYTHONPATH": str(REPOSITORY / "python"),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    nodes = []
    for rank, words in enumerate(command_lines):
        meeting = f"--nnodes {len(command_lines)} --node-rank {rank} --master-port {port}"
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--master-addr",
            "127.0.0.1",
            *meeting.split(),
        ]
        module = ["-m", "reshard"]
        if faults and rank == len(command_lines) - 1:
            preload = f"LD_PRELOAD={REPOSITORY / 'build' / 'libfaults.so'}"
            module = ["--no-python", "env", preload, *faults, sys.executable, *module]
        nodes.append(
            subprocess.Popen(
                [*launcher, *module, *words.split()],
                env=environment,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        )
    try:
        printed = [node.communicate(timeout=TIMEOUT_S) for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    return [
        subprocess.CompletedProcess(node.args, node.returncode, *streams)
        for node, streams in zip(nodes, printed, strict=True)
    ]


def report_of(nodes):
    assert [node.returncode for node in nodes] == [0] * len(nodes), [node.stderr for node in nodes]
    assert not [node.stdout for node in nodes[1:] if node.stdout]
    return json.loads(nodes[0].stdout)


def save_weights(path):
    torch.manual_seed(0)
    torch.save({f"layer{i}.weight": torch.randn(600, 1024) for i in range(6)}, path)


def test_three_nodes_write_what_one_machine_does(reshard, cases):
    cases.copy(ZERO, "in")
    alone = reshard.json("convert", "in", "alone", "--dp", 5)
    together = report_of(torchrun(*["convert in together --dp 5 --verify --json"] * 3))
    assert snapshot("together") == snapshot("alone")
    assert (together["bytes"], together["verified"]) == (alone["bytes"], True)


def test_a_killed_rank_leaves_no_output_and_resume_completes_it(reshard):
    save_weights("in.pt")
    words = "merge in.pt out --max-shard-size 3MB --json"
    nodes = torchrun(words, words, faults=["FAULT_CALLS=pwrite", "FAULT_AT=15", "FAULT=kill"])
    assert all(node.returncode != 0 for node in nodes)
    assert "another rank was lost" in nodes[0].stderr
    assert [name[:17] for name in names_in("out")] == [".reshard-staging-"]

    assert report_of(torchrun(*[words + " --resume"] * 2))["kept_files"] >= 3
    reshard("merge", "in.pt", "alone", "--max-shard-size", "3MB")
    assert snapshot("out") == snapshot("alone")


def test_verify_reports_on_the_first_node_what_either_finds(reshard):
    torch.save({name: torch.full((100,), float("nan")) for name in "ab"}, "in.pt")
    nodes = torchrun(*["verify in.pt --json"] * 2)
    assert all(node.returncode != 0 for node in nodes)
    assert json.loads(nodes[0].stdout) == json.loads(
        reshard.run("verify", "in.pt", "--json").stdout
    )


@pytest.mark.parametrize(("words", "status"), [("merge in.pt out", 0), ("merge absent out", 2)])
def test_without_torchrun_the_module_is_the_command(reshard, words, status):
    save_weights("in.pt")
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY / "python")}
    done = subprocess.run([sys.executable, "-m", "reshard", *words.split()], env=environment)
    assert (done.returncode, Path("out/model.safetensors").exists()) == (status, status == 0)
