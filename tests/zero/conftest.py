import pytest

from recipes.zero.launcher import Launcher


@pytest.fixture(scope="session")
def ranks():
    with Launcher() as launcher:
        yield launcher
