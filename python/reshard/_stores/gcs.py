"""Google Cloud Storage. obstore itself finds Google's Application Default Credentials."""

import os
from typing import Any

from obstore.store import GCSStore

from reshard._stores.bucket import Buckets, is_plain_http


class Gcs(Buckets):
    credentials_hint = (
        "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"
    )

    def _connect(self, bucket: str, client_options: dict[str, Any], **config: Any) -> Any:
        # Google's own libraries send no credentials to this host either.
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            config["base_url"] = emulator if "://" in emulator else f"http://{emulator}"
            config["credential_provider"] = lambda: {"token": "none", "expires_at": None}
        options: Any = client_options | {"allow_http": is_plain_http(config.get("base_url"))}
        return GCSStore(bucket, client_options=options, **config)
