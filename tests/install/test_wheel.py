"""What `make dist` builds from a copy of the sources, in an environment that has nothing else."""

import re
import shutil
import subprocess
import sys

import pytest

from checks import REPOSITORY, assert_same_tensors, read_tensors

CASE = "fsdp/fsdp2-uneven-bf16-w3"
SMOKE = """
import importlib.resources, importlib.util, reshard
assert importlib.util.find_spec("torch") is None
assert (importlib.resources.files("reshard") / "py.typed").is_file()
assert (importlib.resources.files("reshard") / "_core.pyi").is_file()
rows = reshard.open("in").model["embed.weight"][10:20]
assert (rows.shape, str(rows.dtype)) == ((10, 14), "bfloat16")
reshard.convert("in", "resharded", dp=2)
"""


@pytest.mark.slow
def test_the_wheel_needs_nothing_from_the_checkout(cases, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    ignored = shutil.ignore_patterns("build", "build-*", "dist", ".git", "*.so", "tests")
    shutil.copytree(REPOSITORY, "source", ignore=ignored)
    subprocess.run(["make", "-C", "source", "dist"], check=True)
    shutil.move("source/dist", "dist")
    shutil.rmtree("source")
    assert len(list(tmp_path.glob("dist/reshard-*.tar.gz"))) == 1
    subprocess.run([sys.executable, "-m", "venv", "empty"], check=True)
    subprocess.run(["empty/bin/pip", "install", *tmp_path.glob("dist/reshard-*.whl")], check=True)

    cases.copy(CASE, "in")
    subprocess.run(["empty/bin/python", "-c", SMOKE], check=True)
    subprocess.run(["empty/bin/python", "-m", "reshard", "verify", "resharded"], check=True)
    subprocess.run(["empty/bin/reshard", "merge", "resharded", "out"], check=True)
    assert_same_tensors(read_tensors("out"), cases.expected(CASE))

    for binary in ["empty/bin/reshard", *tmp_path.glob("empty/lib/*/site-packages/reshard/*.so")]:
        needed = re.findall(r"(\S+)\.so\S* =>", subprocess.check_output(["ldd", binary], text=True))
        assert "libc" in needed
        assert set(needed) <= {"libc", "libm", "libgcc_s", "libstdc++", "libpthread"}
