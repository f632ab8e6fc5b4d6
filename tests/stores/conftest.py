"""Every test here gives dummy keys, a region and an endpoint on the loopback interface."""

import os

import pytest

from bench import minio
from stores import mock_service
from stores.real_bucket import RealBucket


@pytest.fixture(autouse=True)
def _no_other_host(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    use_endpoint(monkeypatch, "http://127.0.0.1:1")


def use_endpoint(monkeypatch, endpoint):
    azure = f"AccountName=dummy;AccountKey={mock_service.AZURE_KEY};BlobEndpoint={endpoint}"
    others = {"STORAGE_EMULATOR_HOST": endpoint, "AZURE_STORAGE_CONNECTION_STRING": azure}
    for name, value in (minio.environment(endpoint) | others).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def mock(monkeypatch):
    service = mock_service.Buckets()
    use_endpoint(monkeypatch, service.endpoint)
    yield service
    service.close()


@pytest.fixture(scope="session")
def minio_endpoint(tmp_path_factory):
    with minio.server(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(minio_endpoint, monkeypatch):
    use_endpoint(monkeypatch, minio_endpoint)
    return RealBucket()
