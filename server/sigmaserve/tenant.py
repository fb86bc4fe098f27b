"""A tenant: what the holder of an API key may use, and its share of the budgets that all tenants use."""

from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

NameKind = Literal["models", "loras", "controlnets"]


@dataclass(frozen=True)
class Tenant:
    """One table of `--api-keys`. A reload replaces the object, so state that outlives a request is keyed by `name`."""

    name: str
    # Names, in which `*` matches any text. None allows all.
    models: tuple[str, ...] | None = None
    loras: tuple[str, ...] | None = None
    controlnets: tuple[str, ...] | None = None
    max_pending_images: int | None = None
    admin: bool = False
    has_peers: bool = False  # Whether the server has other tenants, for which it must leave capacity.

    def allows_name(self, kind: NameKind, name: str) -> bool:
        patterns: tuple[str, ...] | None = getattr(self, kind)
        # Checkpoint names often contain brackets, which fnmatch would read as a character class.
        return patterns is None or any(fnmatchcase(name, each.translate(_ESCAPES)) for each in patterns)


_ESCAPES = str.maketrans({"[": "[[]", "?": "[?]"})

# The holder of `--api-key`, every client of a server with no key, the library and the CLI.
DEFAULT_TENANT = Tenant("default", admin=True)


class Usage:
    """How much of one shared budget is in use, in total and by tenant name."""

    def __init__(self) -> None:
        self.total = 0
        self.by_tenant = defaultdict[str, int](int)

    def add(self, tenant: Tenant, amount: int) -> None:
        self.total += amount
        self.by_tenant[tenant.name] += amount

    def get_load(self, tenant: Tenant) -> int:
        """Return the amount to compare with the budget when `tenant` asks for more.

        With peers, its own usage counts twice, so it never holds more than remains free. These are the dynamic
        thresholds of Choudhury and Hahne (1998): k busy tenants converge to 1 / (k + 1) of the budget each.
        """
        return self.total + self.by_tenant[tenant.name] if tenant.has_peers else self.total
