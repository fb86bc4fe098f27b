"""The server's configuration. The commands in `cli/` build it from options and environment variables."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path, user_data_path

from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError

DEFAULT_MODEL = "google/ddpm-cifar10-32"

Precision = Literal["fp32", "bf16", "fp16"]
PrecisionChoice = Literal["auto", Precision]
Offload = Literal["auto", "none"]


@dataclass(frozen=True)
class ComputeConfig:
    """Where and how networks run. On one machine, equal configurations give equal pixels."""

    devices: tuple[str, ...] = ("auto",)
    precision: PrecisionChoice = "auto"
    deterministic: bool = False
    cache_dir: Path = field(default_factory=lambda: user_cache_path("sigmaserve"))
    max_device_memory: float | None = None  # In GB. None means what the device has free.
    offload: Offload = "auto"
    lora_dir: Path | None = None  # If set, each model is prepared for per-request LoRAs.
    controlnet_dir: Path | None = None  # If set, each model that takes ControlNets is prepared for them.

    def __post_init__(self) -> None:
        if self.max_device_memory is not None and not 0 < self.max_device_memory < math.inf:
            raise SetupError(f"--max-device-memory {self.max_device_memory} must be a positive number of GB")


@dataclass(frozen=True)
class Limits:
    """Request and queue limits. `max_wait` and the timeouts are in seconds."""

    max_steps: int = 1000
    max_images: int = 64
    max_queue: int = 1024
    max_wait: float = 120.0
    max_body_mb: int = 64
    max_memory_mb: int = 2048
    max_connections: int = 2048
    client_timeout: float = 60.0
    hang_timeout: float = 15.0
    drain_timeout: float = 25.0
    load_timeout: float = 1800.0


# For a single caller that bounds its own concurrency: a bulk run or the library.
NO_QUEUE_LIMITS = Limits(max_queue=2**31, max_wait=math.inf)


def get_default_plan_dir() -> Path:
    return user_data_path("sigmaserve") / "plans"


_SQLITE_PATTERN = re.compile(r"sqlite:///(?!:memory:)([^?]+)")
# A second @ would put the rest of the password into the host name, which connection errors quote.
_POSTGRESQL_PATTERN = re.compile(r"postgres(ql)?(\+psycopg)?://([^@/]*@)?(\[[^@/]+\]|[^@:/?]*)(:\d+)?([/?][^@]*)?")


@dataclass(frozen=True)
class JobConfig:
    """Where jobs are stored. `ttl` and `lease` are in seconds."""

    store: str = field(default="", repr=False)  # A SQLAlchemy URL, which may hold a password; `none`; or the default.
    ttl: float = 3600.0
    lease: float = 30.0
    max_mb: int = 8192

    def __post_init__(self) -> None:
        if self.store != "none" and not (self.sqlite_path or _POSTGRESQL_PATTERN.fullmatch(self.store)):
            forms = "sqlite:///FILE, postgresql://USER:PASSWORD@HOST:PORT/DATABASE or none"
            raise SetupError(f"--job-store must be {forms}. In a password, write @ as %40 and / as %2F")
        if not (math.isfinite(self.ttl) and math.isfinite(self.lease)):
            raise SetupError(f"--job-ttl {self.ttl} and --job-lease {self.lease} must be finite numbers of seconds")

    @property
    def is_enabled(self) -> bool:
        return self.store != "none"

    @property
    def sqlite_path(self) -> Path | None:
        if match := _SQLITE_PATTERN.fullmatch(self.store):
            return Path(match[1]).expanduser()
        return None if self.store else user_data_path("sigmaserve") / "jobs" / "jobs.sqlite"


@dataclass(frozen=True)
class ServerConfig:
    models: dict[str, ModelSpec]  # By served name. The first is the default.
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    api_keys: Path | None = None
    no_auth: bool = False
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()  # As `parse_origin` returns them.
    root_path: str = ""  # As `parse_root_path` returns it.
    plan_dir: Path = field(default_factory=get_default_plan_dir)
    compute: ComputeConfig = field(default_factory=ComputeConfig)
    limits: Limits = Limits()
    jobs: JobConfig = field(default_factory=JobConfig)
    model_dir: Path | None = None
    # The settings of the models in `model_dir`, with no `source`: by case-folded name, and for all others.
    model_settings: dict[str, ModelSpec] = field(default_factory=dict)
    default_spec: ModelSpec = field(default_factory=lambda: ModelSpec(""))


def parse_origin(text: str) -> str:
    """Return `*`, or an origin as a browser spells it in the Origin header."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:.]+\])(:\d+)?", origin, re.ASCII):
        raise SetupError(f"--cors-origin {text!r} must be * or scheme://host[:port], such as https://app.example.com")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def parse_root_path(text: str) -> str:
    """Return the prefix with a leading slash and no trailing one, or an empty string."""
    path = f"/{text.strip().strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[\w~@-][\w~@.-]*)*", path, re.ASCII):
        raise SetupError(f"--root-path {text!r} must be a path of ASCII letters, digits and _~@.-, such as /images")
    return path


def split_list(text: str) -> tuple[str, ...]:
    """Split a comma-separated option value, dropping empty entries."""
    return tuple(entry.strip() for entry in text.split(",") if entry.strip())
