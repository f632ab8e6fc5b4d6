"""Amazon S3 and its likes. botocore finds the settings, so they are those of the AWS CLI."""

import os
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote

import botocore.exceptions
import botocore.session
from botocore.awsrequest import AWSRequest
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies
from obstore.store import S3Store

from reshard._errors import ReshardError, UsageError
from reshard._stores.bucket import Buckets, is_plain_http

#: botocore renews keys that have less than this to live. obstore asks again after half of it.
_SHORTEST_LIFE = timedelta(minutes=10)


class S3(Buckets):
    credentials_hint = "check the credentials, as with `aws sts get-caller-identity`"

    def __init__(self, scheme: str, upload_bytes: int) -> None:
        super().__init__(scheme, upload_bytes)
        self._session = botocore.session.Session()
        self._places: dict[str, dict[str, Any]] = {}

    def _connect(self, bucket: str, client_options: dict[str, Any], **config: Any) -> Any:
        if bucket not in self._places:
            self._places[bucket] = self._place_of(bucket)
        config |= self._places[bucket]
        if credentials := self._session.get_credentials():
            config["credential_provider"] = lambda: _current_keys(credentials)
        else:
            config["skip_signature"] = True
            self.credentials_hint = "no AWS credentials were found, so only public data can be read"
        if attempts := self._session.get_config_variable("max_attempts"):
            config["retry_config"]["max_retries"] = max(attempts - 1, 0)
        if bundle := self._session.get_config_variable("ca_bundle"):
            client_options["root_certificate"] = Path(bundle).read_bytes()
        client_options["allow_http"] = is_plain_http(config.get("endpoint"))
        # The checksum covers each part, so the signature need not.
        config["checksum_algorithm"] = os.environ.get("AWS_CHECKSUM_ALGORITHM", "CRC64NVME")
        options: Any = client_options
        return S3Store(bucket, unsigned_payload=True, client_options=options, **config)

    def _place_of(self, bucket: str) -> dict[str, Any]:
        """The region and the endpoint."""
        session = self._session
        region = (
            os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
        )
        # A client of botocore's would find the same, but take 30 MB for its description of S3.
        configured = ConfiguredEndpointProvider(
            session.full_config, session.get_scoped_config(), "s3"
        )
        if not session.get_config_variable("ignore_configured_endpoint_urls") and (
            endpoint := configured.provide() or os.environ.get("AWS_ENDPOINT")
        ):
            return {"region": region, "endpoint": endpoint}
        # Amazon tells a bucket's region even when it denies the request.
        url = f"{_amazon_endpoint(region)}/{quote(bucket)}"
        http = URLLib3Session(
            session.get_config_variable("ca_bundle") or True, get_environ_proxies(url)
        )
        region = http.send(AWSRequest("HEAD", url).prepare()).headers.get(
            "x-amz-bucket-region", region
        )
        return {"region": region, "endpoint": _amazon_endpoint(region)}

    def _explain(self, error: Exception, path: str, action: str) -> ReshardError:
        if isinstance(error, botocore.exceptions.ProfileNotFound):
            return self.error(UsageError, path, str(error), "check AWS_PROFILE")
        return super()._explain(error, path, action)


def _amazon_endpoint(region: str) -> str:
    return f"https://s3.{region}.amazonaws.com" + (".cn" if region.startswith("cn-") else "")


def _current_keys(credentials: Any) -> dict[str, Any]:
    keys = credentials.get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(timezone.utc) + _SHORTEST_LIFE,
    }
