"""Who may send a request: the checks of its Host, Origin and Authorization headers."""

import base64
import contextlib
import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache

from sigmaserve.api.errors import HttpError
from sigmaserve.config import ServerConfig
from sigmaserve.service.tenants import TenantRegistry
from sigmaserve.tenant import DEFAULT_TENANT, Tenant


def check_host(headers: Mapping[str, str], config: ServerConfig) -> None:
    """Block DNS rebinding, in which a web page resolves its own host name to 127.0.0.1."""
    if not _is_allowed_host(headers.get("host", ""), config.host, config.allowed_hosts):
        message = "The Host header must name localhost. To allow another name, start the server with --allow-host."
        raise HttpError(403, "foreign_host", message)


def check_origin(headers: Mapping[str, str], cors_origins: tuple[str, ...]) -> None:
    """Block a POST from a page on another origin. A browser sends a form or an empty body with no preflight."""
    if not (origin := headers.get("origin")) or origin in cors_origins or "*" in cors_origins:
        return
    # JSON needs a preflight, which only `cors_origins` pass. So it also works behind a proxy that rewrites Host.
    if get_media_type(headers) == "application/json":
        return
    if origin.partition("://")[2].lower() != get_public_host(headers).lower():
        message = "Origin does not match Host. To allow a page on another origin, start the server with --cors-origin."
        raise HttpError(403, "foreign_origin", message)


def get_media_type(headers: Mapping[str, str]) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def get_public_host(headers: Mapping[str, str]) -> str:
    """Return the host that the client addressed, even if a proxy has rewritten Host."""
    return (headers.get("x-forwarded-host") or headers.get("host", "")).partition(",")[0].strip()


def authenticate(headers: Mapping[str, str], tenants: TenantRegistry) -> Tenant:
    if not tenants.requires_key:
        return DEFAULT_TENANT
    for key in _parse_authorization(headers.get("authorization", "")):
        if tenant := tenants.find_by_key(key):
            return tenant
    message = "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY."
    # A Basic challenge would make a browser store the key, and attach it to other pages' requests.
    raise HttpError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def _parse_authorization(authorization: str) -> list[bytes]:
    """Return what may be the key. In Basic credentials: the password, else the user, or all of `user:password`."""
    scheme, _, value = authorization.encode("latin-1").partition(b" ")
    if scheme.lower() in (b"bearer", b"token"):  # Replicate's older clients send Token.
        return [value.strip()]
    if scheme.lower() == b"basic":
        with contextlib.suppress(ValueError):
            credentials = base64.b64decode(value.strip(), validate=True)
            user, _, password = credentials.partition(b":")
            return [password or user, credentials]
    return []


@lru_cache(maxsize=16)
def _is_allowed_host(host_header: str, bound_host: str, allowed_hosts: tuple[str, ...]) -> bool:
    host = re.sub(r":\d*$", "", host_header).strip("[]").lower()
    return not is_loopback(bound_host) or is_loopback(host) or host in map(str.lower, allowed_hosts)
