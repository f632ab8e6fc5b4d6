"""The installed C++ package, as another project finds and uses it."""

import subprocess

from checks import REPOSITORY, assert_same_tensors

CASE = "fsdp/fsdp1-uneven-w3"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_builds_against_the_installed_package_and_runs(reshard, cases, tmp_path):
    prefix = tmp_path / "prefix"
    run("cmake", "--install", REPOSITORY / "build", "--prefix", prefix)
    run("cmake", "-S", REPOSITORY / "examples/cpp", "-B", "b", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "b")

    run("b/first_rows", cases.copy(CASE, "in"), "rows")
    want = {name: t[:2] for name, t in cases.expected(CASE).items() if t.ndim == 2}
    assert_same_tensors(reshard.merged("rows"), want)
    assert run(prefix / "bin/reshard", "--version").startswith("reshard ")

    refused = subprocess.run(["b/first_rows", "absent", "out"], capture_output=True, text=True)
    assert refused.returncode == 2
    assert "absent" in refused.stderr
