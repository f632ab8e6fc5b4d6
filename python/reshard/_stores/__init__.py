"""The stores behind s3://, gs://, az:// and hf://. Each needs an extra, and is imported on use."""

import importlib
import re
import shlex
import sys

from reshard._errors import UnsupportedError, UsageError
from reshard._stores.base import ObjectStore

#: For each scheme: its module, its class, and the extra that it needs with that extra's packages.
_SCHEMES = {
    "s3": ("s3", "S3", "buckets", "obstore botocore"),
    "gs": ("gcs", "Gcs", "buckets", "obstore botocore"),
    "az": ("azure", "Azure", "buckets", "obstore botocore"),
    "hf": ("hub", "Hub", "hub", "huggingface_hub"),
}
_SIGNED = re.compile(r"[?&](sig|signature|token|awsaccesskeyid|x-(amz|goog)-[\w-]+)=", re.I)


def store_for(url: str, known: ObjectStore | None, upload_bytes: int) -> ObjectStore | None:
    """The store for a URL's scheme, or None. `known` is an earlier one for that scheme."""
    scheme, path = split_url(url)
    if scheme not in _SCHEMES:
        return None
    if _SIGNED.search(path) or re.match(r"/[^/]*[:@]|/[^/]*:.*@", path):
        error = UsageError(f"{scheme}://...: the URL has a user, a password or a signature in it")
        error.hint = "give only the bucket and the path; credentials come from the environment"
        raise error
    store = known or _new_store(scheme, upload_bytes)
    store.add_named(path)
    return store


def split_url(url: str) -> tuple[str, str]:
    """The scheme, and the path in its store: ("s3", "/bucket/run") for "s3://bucket/run"."""
    scheme, _, path = url.partition(":/")
    return scheme.lower(), "/" + path.strip("/")


def _new_store(scheme: str, upload_bytes: int) -> ObjectStore:
    name, class_name, extra, packages = _SCHEMES[scheme]
    try:
        module = importlib.import_module(f"reshard._stores.{name}")
    except ModuleNotFoundError as missing:
        error = UnsupportedError(
            f"{scheme}://...: it needs the extra '{extra}', and {missing.name} is not installed"
        )
        # The packages are named because pip cannot find the wheel or the clone again by itself.
        # The `pip` on the PATH may belong to another environment.
        error.hint = f"run: {shlex.quote(sys.executable)} -m pip install {packages}"
        raise error from None
    store: ObjectStore = getattr(module, class_name)(scheme, upload_bytes)
    return store
