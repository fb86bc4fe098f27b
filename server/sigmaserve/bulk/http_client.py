"""The backend of a bulk run with `--server`: load balancing and failover over replicas."""

import asyncio
import contextlib
import itertools
import json
import logging
import time
import uuid
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from sigmaserve.errors import ApiError, OverloadedError
from sigmaserve.service.request_handle import EncodedImage
from sigmaserve_models.utils.errors import SetupError, get_first_line

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT = 5
# A large image can take many minutes on a CPU, so a frozen server is detected by liveness probes instead.
# This only ends a connection that was lost silently.
_INITIAL_READ_TIMEOUT = 3600
_PROBE_INTERVAL_SECONDS = 1.0
_PROBE_TIMEOUT = 5.0
_MAX_PROBE_TIMEOUTS = 3
_DEFAULT_BACKOFF_SECONDS = 1.0
_RETRYABLE_STATUSES = (429, 503)
_PROXY_ERROR_STATUSES = (429, 502, 503, 504)
_PROXY_ERROR_CODES = ("replica_lost", "no_replica")  # From docker/haproxy.cfg, in the server's error format.


class AllServersUnreachableError(ApiError):
    """The latest request to every server failed in the network or at a proxy.

    Attributes:
        had_contact: A server or its proxy has responded before, so the address is not mistyped.
    """

    def __init__(self, message: str, retry_after: float, *, had_contact: bool) -> None:
        super().__init__("unreachable", message, retry_after=retry_after)
        self.had_contact = had_contact


@dataclass
class _Server:
    url: str
    backoff_until: float = 0.0
    is_unreachable: bool = False
    probe_timeout_count: int = 0  # Since its last response of any kind.
    requests: set[asyncio.Timeout] = field(default_factory=set)  # Expiring one aborts its request.

    @property
    def is_frozen(self) -> bool:
        return self.probe_timeout_count >= _MAX_PROBE_TIMEOUTS


class HttpClient:
    """Sends each request to the server with the fewest requests in flight. A server that fails gets a backoff."""

    def __init__(self, http: httpx.AsyncClient, urls: Sequence[str]) -> None:
        self._http = http
        self._servers = [_Server(url) for url in dict.fromkeys(urls)]
        self._read_timeout = _INITIAL_READ_TIMEOUT
        self._had_contact = False
        self._base64_cache: dict[bytes, bytes] = {}  # All requests of a run have the same binary inputs.

    async def resolve(self, fields: dict[str, Any]) -> dict[str, Any]:
        return await self._send_request("POST", "/resolve", self._encode_body(fields))

    async def get_capacity(self, model: str) -> tuple[int, int]:
        cards = (await self._send_request("GET", "/models", []))["models"]
        card = next(card for card in cards if card["name"] == model)
        if "full_batch" not in card:  # It was evicted, or another replica resolved the run.
            await self.resolve({"model": model})
            raise ApiError("loading", f"model={model} was not loaded.", retry_after=_DEFAULT_BACKOFF_SECONDS)
        return card["full_batch"] * len(self._servers), card["limits"]["max_images"]

    async def generate(self, fields: dict[str, Any]) -> tuple[dict[str, Any], list[EncodedImage]]:
        body = await self._send_request("POST", "/generate", self._encode_body(fields))
        images = [EncodedImage(image["seed"], image["b64"] and b64decode(image["b64"])) for image in body.pop("images")]
        return body, images

    @contextlib.asynccontextmanager
    async def monitor_servers(self) -> AsyncIterator[None]:
        """Probe every server's liveness for the duration of the block."""
        async with asyncio.TaskGroup() as task_group:
            tasks = [task_group.create_task(self._monitor_server(server)) for server in self._servers]
            yield
            for task in tasks:
                task.cancel()

    async def _monitor_server(self, server: _Server) -> None:
        """Abort the requests of a frozen server. Only timeouts count: a busy or draining server answers or refuses."""
        while True:
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            try:
                await self._http.get(f"{server.url}/health/live", timeout=_PROBE_TIMEOUT)
                server.probe_timeout_count = 0
            except httpx.TimeoutException:
                server.probe_timeout_count += 1
            except httpx.RequestError:
                server.probe_timeout_count = 0
            if server.is_frozen:
                self._mark_unreachable(server, "its health check timed out")
                for timeout in server.requests:
                    if not timeout.expired():
                        timeout.reschedule(0)

    def _encode_body(self, fields: dict[str, Any]) -> list[bytes]:
        """Return the chunks of a JSON object. Each binary input is encoded once, and shared by all requests."""
        marker = uuid.uuid4().hex
        files = []

        def convert(value: Any) -> object:
            if not isinstance(value, bytes):
                return dict(value)  # An entry of `loras` or `controlnets`.
            if value not in self._base64_cache:
                self._base64_cache[value] = b64encode(value)
            files.append(self._base64_cache[value])
            return marker

        first, *others = json.dumps(fields, default=convert).encode().split(marker.encode())
        return [first, *itertools.chain(*zip(files, others, strict=True))]

    async def _send_request(self, method: str, path: str, chunks: list[bytes]) -> dict[str, Any]:
        now = time.monotonic()
        server = min(self._get_candidates(), key=lambda server: (max(now, server.backoff_until), len(server.requests)))
        headers = {"Content-Type": "application/json", "Content-Length": str(sum(map(len, chunks)))}
        read_timeout = self._read_timeout
        try:
            async with asyncio.timeout(None) as timeout:
                server.requests.add(timeout)
                response = await self._http.request(
                    method,
                    server.url + path,
                    content=_iterate_chunks(chunks),
                    headers=headers,
                    timeout=httpx.Timeout(read_timeout, connect=_CONNECT_TIMEOUT),
                )
        except TimeoutError:
            raise self._mark_unreachable(server, "its health check timed out") from None
        except httpx.TransportError as error:
            if isinstance(error, httpx.ReadTimeout):  # The request may need more time, so its retry gets it.
                self._read_timeout = 2 * read_timeout
            raise self._mark_unreachable(server, get_first_line(error)) from None
        finally:
            server.requests.discard(timeout)
        self._had_contact, server.probe_timeout_count = True, 0
        return self._parse_response(server, response)

    def _parse_response(self, server: _Server, response: httpx.Response) -> dict[str, Any]:
        status, url = response.status_code, _redact_url(server.url)
        try:
            body: dict[str, Any] = response.json()
            error = None if response.is_success else ApiError(body["error"]["code"], body["error"]["message"])
        except (ValueError, KeyError, TypeError):
            if status in _PROXY_ERROR_STATUSES:
                raise self._mark_unreachable(server, f"a proxy returned status {status}") from None
            raise SetupError(f"{url} is not a sigmaserve server: it returned status {status}") from None
        if error and (status == 502 or error.code in _PROXY_ERROR_CODES):
            raise self._mark_unreachable(server, f"a proxy returned status {status}, {error.code}")
        server.is_unreachable = False
        if error is None:
            return body
        if status == 401:
            raise SetupError(f"{url} requires a valid API key: set SIGMASERVE_API_KEY or --api-key")
        if status in _RETRYABLE_STATUSES:
            delay = self._start_backoff(server, float(response.headers.get("retry-after", _DEFAULT_BACKOFF_SECONDS)))
            if status == 429 and delay:  # Otherwise another server may have room.
                error = OverloadedError(error.code, str(error))
            error.retry_after = delay
        raise error

    def _get_candidates(self) -> list[_Server]:
        """A frozen server gets no requests until it answers a probe, because each would wait for several probes."""
        return [server for server in self._servers if not server.is_frozen] or self._servers

    def _mark_unreachable(self, server: _Server, reason: str) -> ApiError:
        """Record a failed connection, and return the retryable error to raise."""
        message = f"Cannot reach {_redact_url(server.url)}: {reason}"
        if not server.is_unreachable:
            logger.warning("%s. Retrying", message)
        server.is_unreachable = True
        delay = self._start_backoff(server, _DEFAULT_BACKOFF_SECONDS)
        if all(server.is_unreachable for server in self._servers):
            return AllServersUnreachableError(message, delay, had_contact=self._had_contact)
        return ApiError("unreachable", message, retry_after=delay)

    def _start_backoff(self, server: _Server, seconds: float) -> float:
        """Avoid `server` for `seconds`, and return the delay until any server is available."""
        now = time.monotonic()
        server.backoff_until = now + seconds
        return max(0.0, min(server.backoff_until for server in self._get_candidates()) - now)


@contextlib.asynccontextmanager
async def open_http_client(addresses: Sequence[str], api_key: str | None) -> AsyncIterator[HttpClient]:
    headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    async with httpx.AsyncClient(headers=headers, limits=limits) as http:
        client = HttpClient(http, [_parse_base_url(address) for address in addresses])
        async with client.monitor_servers():
            yield client


async def _iterate_chunks(chunks: list[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk


def _parse_base_url(address: str) -> str:
    """Accept a bare host, the URL of `/generate`, or the base URL of an OpenAI client."""
    url = address.strip().rstrip("/").removesuffix("/generate").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    with contextlib.suppress(httpx.InvalidURL):
        parsed = httpx.URL(url)
        if parsed.host and parsed.scheme in ("http", "https") and (parsed.port or 0) < 2**16:
            return url
    raise SetupError("--server must be an address such as http://localhost:8000")


def _redact_url(url: str) -> str:
    """Remove the user name and password."""
    return str(httpx.URL(url).copy_with(userinfo=b""))
