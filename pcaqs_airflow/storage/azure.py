"""Azure's forms of URI, and its file system from any of Airflow's Azure storage connections."""

from __future__ import annotations

from typing import Any

import fsspec

from pcaqs_airflow.errors import SettingsError

AZURE_SCHEMES = ("abfs", "abfss", "az", "adl", "wasb", "wasbs")


def azure_filesystem(connection: Any | None, host: str) -> fsspec.AbstractFileSystem:
    """`host` is the account's, as in `container@account.dfs.core.windows.net`, or is empty."""
    account, options = host.partition(".")[0], {}
    if connection:
        options = _login(connection, host)
    elif host:
        options = {"account_name": account, "account_host": host.replace(".dfs.", ".blob.")}
    fs = fsspec.filesystem("abfs", **options)
    if account and (opened := fs.service_client.account_name) not in (account, None):
        raise SettingsError(
            f"The URI names the Azure account {account!r}, but the credentials are for {opened!r}. "
            "Correct the URI, or name another connection."
        )
    return fs


def _login(connection: Any, host: str) -> dict[str, Any]:
    """The fields have the meanings that Airflow's WasbHook gives them."""
    extras = {name.rpartition("__")[2]: v for name, v in connection.extra_dejson.items() if v}
    if "connection_string" in extras:
        return {"connection_string": extras["connection_string"]}
    tenant = extras.get("tenant_id")
    login = extras.get("account_name") or (None if tenant else connection.login)
    address = extras.get("account_host") or connection.host or host or login or ""
    scheme, _, server = address.replace(".dfs.", ".blob.").rstrip("/").rpartition("://")
    server += "" if "." in server or scheme else ".blob.core.windows.net"
    account, url = login or server.partition(".")[0], f"{scheme or 'https'}://{server}"
    key = extras.get("account_key") or extras.get("shared_access_key") or connection.password
    if token := extras.get("sas_token"):
        given_url, _, token = token.rpartition("?")
        text = f"BlobEndpoint={given_url or url};SharedAccessSignature={token}"
    elif key and not tenant:
        text = f"AccountName={account};AccountKey={key};BlobEndpoint={url}"
    else:
        options = {"account_name": account, "account_host": server, "anon": "anon" in extras}
        if tenant:
            secret = {"client_id": connection.login, "client_secret": connection.password}
            return {**options, "tenant_id": tenant, **secret}
        return options
    return {"connection_string": text}
