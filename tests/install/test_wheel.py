"""reshard as users install it, in an environment that has nothing else.

Each way of installing builds the project again, so CI runs only the plain wheel of `make dist`.
`make release-check` adds the wheel for an old glibc and the git URL.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench import minio
from checks import REPOSITORY, Command, assert_same_tensors, read_tensors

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
SYSTEM_LIBRARIES = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "libstdc++"}

pytestmark = pytest.mark.slow
only_for_a_release = pytest.mark.skipif(
    os.environ.get("RESHARD_INSTALLS") != "all", reason="`make release-check` runs it"
)


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # Compiling the modules of the extras would take longer than using them.
    monkeypatch.setenv("PIP_COMPILE", "no")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The URL of an empty bucket in MinIO, which takes each of its folders for one."""
    (tmp_path / "minio/data/bucket").mkdir(parents=True)
    for name in list(os.environ):
        if name.startswith("AWS_"):
            monkeypatch.delenv(name)
    with minio.server(tmp_path / "minio") as endpoint:
        for name, value in minio.environment(endpoint).items():
            monkeypatch.setenv(name, value)
        yield "s3://bucket"


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def make_dist(*variables):
    """Builds from a copy of the sources, which it then removes. Returns the wheel."""
    ignored = shutil.ignore_patterns("build", "build-*", "dist", ".git", "*.so", "tests")
    shutil.copytree(REPOSITORY, "source", ignore=ignored)
    subprocess.run(["make", "-C", "source", "dist", *variables], check=True)
    shutil.move("source/dist", "dist")
    shutil.rmtree("source")
    assert len(list(Path().glob("dist/reshard-*.tar.gz"))) == 1
    (wheel,) = Path().glob("dist/reshard-*.whl")
    return wheel.absolute()


def install(folder, requirement):
    """Makes the environment if it is not there. It is never activated."""
    if not Path(folder).exists():
        run(sys.executable, "-m", "venv", folder)
    run(f"{folder}/bin/pip", "install", requirement)
    return Command(Path(folder, "bin/reshard").absolute())


def binaries_in(folder):
    (extension,) = Path(folder).glob("lib/*/site-packages/reshard/*.so")
    return [Path(folder, "bin/reshard"), extension]


def check_local_jobs(installed, reference, cases):
    python = installed.executable.with_name("python")
    cases.copy(CASE, "in")
    run(python, "-c", SMOKE)
    run(python, "-m", "reshard", "verify", "resharded")
    assert_same_tensors(installed.merged("resharded"), cases.expected(CASE))

    examples = REPOSITORY / "examples"
    for command, out in ((installed, "tuned"), (reference, "want")):
        options = ("--merge-adapter", "--like", examples / "llama-base")
        command("convert", examples / "llama-lora", out, *options)
    assert_same_tensors(read_tensors("tuned"), read_tensors("want"))


def check_bucket(installed, url, cases):
    installed("convert", "in", url, "--dp", 2)
    assert_same_tensors(installed.merged(url), cases.expected(CASE))


def suggested_command(installed, url):
    """What the error says to run while the extra is missing."""
    refused = installed.run("inspect", url)
    assert refused.returncode == 2 and "the extra 'buckets'" in refused.stderr
    return re.search(r"^hint: run: (.+)", refused.stderr, re.MULTILINE)[1]


def check_installs(source, reference, cases, bucket):
    """Installs from the URL `source` without the extras, and then with them."""
    installed = install("env", f"reshard @ {source}")
    check_local_jobs(installed, reference, cases)
    assert "env/bin/python" in suggested_command(installed, bucket)

    install("env", f"reshard[buckets,hub] @ {source}")
    check_bucket(installed, f"{bucket}/with-extras", cases)
    run("env/bin/python", "-c", "import reshard._stores.hub")

    for binary in binaries_in("env"):
        needed = re.findall(r"(\S+)\.so\S* =>", run("ldd", binary))
        assert "libc" in needed
        assert set(needed) <= SYSTEM_LIBRARIES


def check_suggested_command(source, cases, bucket):
    installed = install("other env", f"reshard @ {source}")
    run("sh", "-c", suggested_command(installed, bucket))
    check_bucket(installed, f"{bucket}/as-suggested", cases)


def test_the_wheel_needs_nothing_from_the_checkout(reshard, cases, bucket):
    check_installs(make_dist().as_uri(), reshard, cases, bucket)


@only_for_a_release
def test_the_wheel_for_an_old_glibc_needs_nothing_newer(reshard, cases, bucket):
    wheel = make_dist("GLIBC=2.28")
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    check_installs(wheel.as_uri(), reshard, cases, bucket)
    check_suggested_command(wheel.as_uri(), cases, bucket)
    for binary in binaries_in("env"):
        dynamic = run("readelf", "--dynamic", "--version-info", "--wide", binary)
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", dynamic))) <= 28
        assert not re.findall(r"GLIBCXX_|CXXABI_|libstdc\+\+|RPATH|RUNPATH", dynamic)


@only_for_a_release
def test_the_last_commit_installs_from_a_git_url(reshard, cases, bucket, tmp_path, monkeypatch):
    # pip keeps the wheel of a URL that names a commit, and so builds only once.
    monkeypatch.delenv("PIP_NO_CACHE_DIR", raising=False)
    monkeypatch.setenv("PIP_CACHE_DIR", str(tmp_path / "cache"))
    commit = run("git", "-C", REPOSITORY, "rev-parse", "HEAD").strip()
    # Older releases of pip refuse a URL without a host.
    source = f"git+{REPOSITORY.as_uri().replace('://', '://localhost')}@{commit}"
    check_installs(source, reshard, cases, bucket)
    check_suggested_command(source, cases, bucket)
