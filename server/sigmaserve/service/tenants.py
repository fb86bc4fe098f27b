"""The tenants of `--api-key` and `--api-keys`, by key and by name. No message contains a key."""

import hashlib
import hmac
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sigmaserve.config import ServerConfig
from sigmaserve.errors import sanitize_text
from sigmaserve.settings_file import read_toml
from sigmaserve.tenant import DEFAULT_TENANT, Tenant
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.file_hashes import FileIdentity, get_file_identity, wait_for_next_tick

logger = logging.getLogger(__name__)

_NAME_PATTERN = re.compile(r"[\w.@ -]{1,64}")
_KEY_PATTERN = re.compile(r"[!-~]+")  # What every client can send in a header.


class _TenantTable(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    key: str | list[str]  # Several, while one is being rotated.
    models: list[str] | None = None
    loras: list[str] | None = None
    controlnets: list[str] | None = None
    max_pending_images: Annotated[int, Field(ge=1)] | None = None
    admin: bool = False


class TenantRegistry:
    """Each lookup checks the file's identity, so an edit applies from the next request."""

    def __init__(self, config: ServerConfig) -> None:
        """Raise `SetupError` if `--api-keys` is invalid."""
        self._api_key, self._path = config.api_key, config.api_keys
        self.requires_key = bool(self._api_key or self._path)
        self._error: str | None = None  # Why the file is not in effect.
        self._identity: FileIdentity | None = None
        self._update_identity()
        self._load_tenants()

    def find_by_key(self, key: bytes) -> Tenant | None:
        """Digests have a fixed length, so the comparison's timing does not reveal a key's length."""
        self._reload_if_changed()
        digest = hashlib.sha256(key).digest()
        return next((tenant for each, tenant in self._by_digest.items() if hmac.compare_digest(each, digest)), None)

    def find_by_name(self, name: str) -> Tenant | None:
        """Return the tenant's current settings, or None if it has been removed."""
        self._reload_if_changed()
        return self._by_name.get(name)

    def is_file_valid(self) -> bool:
        self._reload_if_changed()
        return not self._error

    def _update_identity(self) -> bool:
        """Return whether the file has changed since the last call."""
        previous = self._identity
        try:
            self._identity = get_file_identity(self._path) if self._path else None
        except OSError:  # Reading the file reports the reason.
            self._identity = None
        if self._identity and self._identity != previous:
            wait_for_next_tick(self._identity.ctime_ns)  # Otherwise a further write could keep the identity.
        return self._identity != previous

    def _reload_if_changed(self) -> None:
        if not (self._update_identity() or self._error):  # An error of the file system may be transient.
            return
        try:
            self._load_tenants()
        except SetupError as error:
            if self._error != str(error):
                logger.error("%s. The previous keys remain in effect.", error)
            self._error = str(error)
        else:
            self._error = None
            logger.info("Reloaded %s: %d tenants", self._path, len(self._by_name))

    def _load_tenants(self) -> None:
        entries = _read_tenants(self._path) if self._path else []
        if self._api_key or not self._path:
            if any(tenant.name == DEFAULT_TENANT.name for tenant, _ in entries):
                raise SetupError(f"In {self._path}, [{DEFAULT_TENANT.name}] is the tenant of --api-key; rename it")
            entries.append((DEFAULT_TENANT, [self._api_key] if self._api_key else []))
        by_name = {tenant.name: replace(tenant, has_peers=len(entries) > 1) for tenant, _ in entries}
        by_digest: dict[bytes, Tenant] = {}
        for name, key in ((tenant.name, key) for tenant, keys in entries for key in keys):
            holder = by_digest.setdefault(hashlib.sha256(key.encode()).digest(), by_name[name])
            if holder.name != name:
                raise SetupError(f"In {self._path}, [{holder.name}] and [{name}] have the same key; change one")
        self._by_name, self._by_digest = by_name, by_digest


def _read_tenants(path: Path) -> list[tuple[Tenant, list[str]]]:
    """Return each tenant and its keys. An empty file is an error, since an editor may have just truncated it."""
    document = read_toml(path)
    if not document or not all(isinstance(entries, dict) for entries in document.values()):
        raise SetupError(f'{path} must consist of one table for each tenant, such as [acme] with key = "..."')
    return [_parse_table(f"In {path}, [{sanitize_text(name)}]", name, entries) for name, entries in document.items()]


def _parse_table(context: str, name: str, entries: object) -> tuple[Tenant, list[str]]:
    if not _NAME_PATTERN.fullmatch(name):
        raise SetupError(f"{context} must be named with 1 to 64 letters, digits, spaces or any of _.@-")
    try:
        table = _TenantTable.model_validate(entries)
    except ValidationError as error:
        detail = error.errors()[0]
        if detail["type"] == "extra_forbidden":  # Its name may be a key that was pasted in the wrong position.
            raise SetupError(f"{context} has a field other than {', '.join(_TenantTable.model_fields)}") from None
        raise SetupError(f"{context} `{detail['loc'][0]}`: {detail['msg']}") from None
    keys = [table.key] if isinstance(table.key, str) else table.key
    if not (keys and all(map(_KEY_PATTERN.fullmatch, keys))):
        raise SetupError(f"{context} `key` must be one or more printable ASCII characters, with no spaces")
    models, loras, controlnets = (
        None if names is None else tuple(names) for names in (table.models, table.loras, table.controlnets)
    )
    return Tenant(name, models, loras, controlnets, table.max_pending_images, table.admin), keys
