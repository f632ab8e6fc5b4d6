"""A new bucket in MinIO. botocore fills and reads it, so no check relies on our client."""

import functools
import uuid
from pathlib import Path

import botocore.session

from checks import snapshot


@functools.cache
def _client():
    return botocore.session.Session().create_client("s3", "us-east-1")


def files_in(folder):
    return {name: data for name, data in snapshot(folder).items() if data is not None}


class RealBucket:
    def __init__(self):
        self.name = uuid.uuid4().hex
        _client().create_bucket(Bucket=self.name)

    def url(self, path):
        return f"s3://{self.name}/{path}"

    def put_folder(self, folder, path):
        for name, data in files_in(folder).items():
            _client().put_object(Bucket=self.name, Key=f"{path}/{name}", Body=data)
        return self.url(path)

    def below(self, path):
        listed = _client().list_objects_v2(Bucket=self.name, Prefix=f"{path}/").get("Contents", [])
        return {
            str(Path(one["Key"]).relative_to(path)): self.get(one["Key"])["Body"].read()
            for one in listed
        }

    def get(self, key):
        return _client().get_object(Bucket=self.name, Key=key, ChecksumMode="ENABLED")

    def open_uploads(self):
        return _client().list_multipart_uploads(Bucket=self.name).get("Uploads", [])
