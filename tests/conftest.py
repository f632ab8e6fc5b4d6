"""Fixtures that all test folders share."""

import os
import tarfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("checks")

from checks import ARCHIVES, REPOSITORY, Cases, Command  # noqa: E402


@pytest.fixture(scope="session")
def executable():
    """The command under test: $RESHARD, or else what `make build` leaves."""
    path = Path(os.environ.get("RESHARD") or REPOSITORY / "build" / "reshard").resolve()
    if not path.is_file():
        pytest.fail(f"{path} does not exist: run `make build`, or set RESHARD", pytrace=False)
    return path


@pytest.fixture
def reshard(executable, tmp_path, monkeypatch):
    """Runs the command. The test moves to an empty folder, so its paths can be relative."""
    monkeypatch.chdir(tmp_path)
    return Command(executable)


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """The unpacked archives. Tests share them, and change only copies."""
    folder = tmp_path_factory.mktemp("cases")
    for path in ARCHIVES:
        with tarfile.open(path) as archive:
            # Not the argument `filter`, which Debian 12's Python lacks.
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(folder)
    return Cases(folder)
