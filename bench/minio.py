"""A MinIO server on the loopback interface, for the benchmark and the tests."""

import contextlib
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from bench.errors import BenchError

PROGRAMS = Path(__file__).resolve().parents[1] / "build/servers/bin"
KEY, SECRET = "dummy-key", "dummy-secret"


def environment(endpoint: str) -> dict[str, str]:
    """With these, no client asks any other host for keys or for a region."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def server(folder: Path, compresses: bool = False) -> Iterator[str]:
    """Keeps its objects in `folder`, and gives its endpoint."""
    if not (PROGRAMS / "minio").is_file():
        raise BenchError("MinIO is not installed; run `make build/servers/.installed`")
    address = f"127.0.0.1:{free_port()}"
    (folder / "data").mkdir(parents=True, exist_ok=True)
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    settings |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    if compresses:
        settings |= {"MINIO_COMPRESSION_ENABLE": "on", "MINIO_COMPRESSION_MIME_TYPES": "*"}
    options = ["--quiet", "--address", address, "--certs-dir", str(folder / "certs")]
    with subprocess.Popen(
        [PROGRAMS / "minio", "server", *options, folder / "data"],
        env=os.environ | settings,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            while not _is_ready(address):
                if process.poll() is not None:
                    raise BenchError(f"MinIO exited with {process.returncode}")
                time.sleep(0.05)
            yield f"http://{address}"
        finally:
            process.kill()


def _is_ready(address: str) -> bool:
    try:
        with urllib.request.urlopen(f"http://{address}/minio/health/cluster", timeout=5):
            return True
    except OSError:
        return False
