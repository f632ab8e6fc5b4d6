"""Azure Blob Storage, as az://container/path. The account comes from the environment."""

import os
import shutil
from typing import Any

from obstore.store import AzureStore

from reshard._errors import UsageError
from reshard._stores.bucket import Buckets, is_plain_http

#: obstore's name for each setting, with the Azure CLI's variable and its connection string's field.
_SETTINGS = {
    "account_name": ("AZURE_STORAGE_ACCOUNT", "AccountName"),
    "account_key": ("AZURE_STORAGE_KEY", "AccountKey"),
    "sas_key": ("AZURE_STORAGE_SAS_TOKEN", "SharedAccessSignature"),
    "endpoint": ("AZURE_STORAGE_SERVICE_ENDPOINT", "BlobEndpoint"),
}
#: If any of these is set, obstore uses that identity.
_IDENTITIES = ("AZURE_CLIENT_ID", "IDENTITY_ENDPOINT", "AZURE_STORAGE_ACCOUNT_KEY")


class Azure(Buckets):
    credentials_hint = "set AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, or run `az login`"

    def _connect(self, bucket: str, client_options: dict[str, Any], **config: Any) -> Any:
        text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
        fields = dict(field.split("=", 1) for field in text.split(";") if "=" in field)
        for name, (variable, field) in _SETTINGS.items():
            if value := fields.get(field) or os.environ.get(variable):
                config[name] = value
        if "account_name" not in config and "AZURE_STORAGE_ACCOUNT_NAME" not in os.environ:
            hint = "set AZURE_STORAGE_ACCOUNT"
            raise self.error(UsageError, f"/{bucket}", "nothing names its storage account", hint)
        if "endpoint" not in config and "EndpointSuffix" in fields:
            config["endpoint"] = f"https://{config['account_name']}.blob.{fields['EndpointSuffix']}"
        has_secret = config.keys() & {"account_key", "sas_key"} or os.environ.keys() & _IDENTITIES
        if not has_secret and shutil.which("az"):
            config["use_azure_cli"] = True
        endpoint = config.get("endpoint") or os.environ.get("AZURE_STORAGE_ENDPOINT")
        options: Any = client_options | {"allow_http": is_plain_http(endpoint)}
        return AzureStore(bucket, client_options=options, **config)
