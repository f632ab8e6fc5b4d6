import pytest

from recipes.megatron.worker import Worker


@pytest.fixture(scope="module")
def megatron():
    with Worker() as worker:
        yield worker
