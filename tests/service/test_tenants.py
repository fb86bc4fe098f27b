"""The file of API keys, and each tenant's models and share of the service's budgets."""

import contextlib
import errno
from pathlib import Path
from unittest.mock import Mock

import pytest

from sigmaserve.config import ServerConfig
from sigmaserve.errors import FieldError, ModelNotFoundError, OverloadedError
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.service import Service
from sigmaserve.service.tenants import TenantRegistry
from sigmaserve.tenant import DEFAULT_TENANT, Tenant
from sigmaserve_models.utils.errors import SetupError
from tests.service.test_service import MEGABYTE, run_async, start_service

ACME, GLOBEX = Tenant("acme", has_peers=True), Tenant("globex", has_peers=True)
VALID_FILE = '[acme]\nkey = "secret-1"\nmodels = ["a"]\n[globex]\nkey = ["secret-2", "secret-3"]\nadmin = true\n'
BROKEN_FILES = {
    "": "one table for each tenant",
    'key = "secret-9"': "one table for each tenant",
    '[acme]\nkey = "secret-9': "as TOML",
    "[acme]\nadmin = true": "`key`: Field required",
    '[acme]\nkey = ""': "printable ASCII",
    "[acme]\nkey = []": "printable ASCII",
    '[acme]\nkey = "secret 9"': "printable ASCII",
    '[acme]\nkey = "secret-9"\nmodel = ["a"]': "a field other than key, models",
    '[acme]\nkey = "a"\nsecret-9 = "key"': "a field other than key, models",
    '[acme]\nkey = "secret-9"\nmodels = "a"': "`models`: Input should be a valid list",
    '[acme]\nkey = "secret-9"\nadmin = "false"': "`admin`: Input should be a valid boolean",
    '[acme]\nkey = "secret-9"\nmax_pending_images = 0': "greater than or equal to 1",
    '[acme]\nkey = "secret-9"\n[globex]\nkey = "secret-9"': r"\[acme\] and \[globex\] have the same key",
    '[acme]\nkey = "secret-0"': r"\[acme\] and \[default\] have the same key",
    '[default]\nkey = "secret-9"': "the tenant of --api-key",
    '["a\\nb"]\nkey = "secret-9"': "must be named",
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys.toml").write_text(VALID_FILE)
    return tmp_path / "keys.toml"


def create_registry(path, api_key="secret-0"):
    return TenantRegistry(ServerConfig({}, api_key=api_key, api_keys=path))


def get_key_holders(registry):
    tenants = {index: registry.find_by_key(f"secret-{index}".encode()) for index in range(10)}
    return {index: tenant.name for index, tenant in tenants.items() if tenant}


def test_each_key_selects_its_tenant(path):
    registry = create_registry(path)
    assert get_key_holders(registry) == {0: "default", 1: "acme", 2: "globex", 3: "globex"}
    assert registry.find_by_name("acme") == Tenant("acme", models=("a",), has_peers=True)
    assert create_registry(path, api_key=None).find_by_name("default") is None
    assert create_registry(None, api_key=None).find_by_name("default") == DEFAULT_TENANT


def test_edit_applies_to_the_next_lookup(path):
    registry = create_registry(path, api_key=None)
    for index in (4, 5, 6):  # Equal sizes, in quick succession.
        path.write_text(f'[acme]\nkey = "secret-{index}"')
        assert get_key_holders(registry) == {index: "acme"}
    assert (registry.find_by_name("acme"), registry.find_by_name("globex")) == (Tenant("acme"), None)


@pytest.mark.parametrize(("text", "message"), [*BROKEN_FILES.items(), (None, "No such file")])
def test_broken_file_prevents_a_start_and_changes_no_running_server(path, caplog, text, message):
    registry = create_registry(path)
    expected = get_key_holders(registry)
    path.unlink() if text is None else path.write_text(text)
    assert (get_key_holders(registry), registry.requires_key, registry.is_file_valid()) == (expected, True, False)
    assert caplog.text.count("The previous keys remain") == 1
    assert "secret" not in caplog.text.replace(str(path), "")
    with pytest.raises(SetupError, match=message):
        create_registry(path)
    path.write_text('[acme]\nkey = "secret-4"')
    assert (get_key_holders(registry), registry.is_file_valid()) == ({0: "default", 4: "acme"}, True)


def test_revocation_applies_after_a_transient_read_error(path, monkeypatch):
    registry = create_registry(path, api_key=None)
    path.write_text('[acme]\nkey = "secret-4"')
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", Mock(side_effect=OSError(errno.EIO, "Input/output error")))
        assert not registry.is_file_valid()
    assert get_key_holders(registry) == {4: "acme"}


def test_only_the_asterisk_is_a_wildcard():
    tenant = Tenant("acme", loras=("acme/*", "ink [v2]?"), models=())
    names = ["acme/a", "acme/b/c", "ink [v2]?", "Acme/a", "acme2/a", "x/acme/a", "ink v?", "ink [v2]x"]
    assert [name for name in names if tenant.allows_name("loras", name)] == names[:3]
    assert (tenant.allows_name("models", "a"), tenant.allows_name("controlnets", "a")) == (False, True)


@run_async
async def test_directory_models_are_matched_among_the_tenants_own(tmp_path):
    def add_model(name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.safetensors").touch()

    for name in ("acme/base", "acme/private", "globex/base"):
        add_model(name)
    catalog = Service(ServerConfig({}, plan_dir=Path("/nonexistent"), model_dir=tmp_path)).catalog
    globex = Tenant("globex", models=("globex/*",))
    assert [await catalog.find_name(name, globex) for name in (None, "base")] == ["globex/base"] * 2
    add_model("globex/added")
    assert [entry.name for entry in await catalog.list_entries(globex)] == ["globex/base", "globex/added"]
    assert await catalog.find_name(None, Tenant("globex", models=("acme/p*",))) == "acme/private"
    for name in ("acme/private", "private", "ACME/private.safetensors"):
        with pytest.raises(ModelNotFoundError, match=r"Unknown model .* Use one of: globex/\w+, globex/\w+\.$"):
            await catalog.find_entry(name, globex)
    with pytest.raises(ModelNotFoundError, match="none matches"):
        await catalog.find_entry(None, Tenant("empty", models=()))


def submit_until_rejected(service, stack, tenant, **fields):
    """Return the number of accepted requests, and the error."""
    for count in range(1000):
        try:
            stack.callback(service.submit(GenerateRequest(**fields), tenant=tenant).close)
        except OverloadedError as error:
            return count, error
    pytest.fail("No request was rejected")


@run_async
async def test_max_pending_images_bounds_only_its_tenant():
    bounded = Tenant("bounded", max_pending_images=5, has_peers=True)
    async with start_service() as service:
        with contextlib.ExitStack() as stack:
            with pytest.raises(FieldError, match="n=6 exceeds this key's max_pending_images=5"):
                await service.resolve(GenerateRequest(n=6), bounded)
            count, error = submit_until_rejected(service, stack, bounded, n=2)
            assert (count, error.code) == (2, "queue_full")
            assert "6 images would exceed this key's max_pending_images=5" in str(error)
            stack.callback(service.submit(GenerateRequest(n=64), tenant=ACME).close)
            service.executor.finish_assigned_images()
            assert submit_until_rejected(service, stack, bounded)[0] == 5


@pytest.mark.parametrize(
    ("limits", "fields"),
    [
        ({"max_queue": 100}, {}),
        ({"max_memory_mb": 1}, {"n": 16}),
        ({"max_wait": 20}, {"sampler": "euler", "steps": 99, "n": 8}),
    ],
    ids=["queue", "memory", "wait"],
)
@run_async
async def test_flood_leaves_room_for_another_tenant(limits, fields):
    async with start_service(**limits) as service:
        with contextlib.ExitStack() as stack:
            flood_count, _ = submit_until_rejected(service, stack, ACME, **fields)
            other_count, _ = submit_until_rejected(service, stack, GLOBEX, **fields)
            assert other_count >= flood_count // 2 > 5


@run_async
async def test_uploads_leave_room_for_another_tenant():
    async with start_service(max_body_mb=1) as service:
        with contextlib.ExitStack() as stack:
            for _ in range(2):
                stack.enter_context(service.track_upload(ACME)).add_bytes(MEGABYTE)
            with pytest.raises(OverloadedError), service.track_upload(ACME) as upload:
                upload.add_bytes(MEGABYTE)
            stack.enter_context(service.track_upload(GLOBEX)).add_bytes(MEGABYTE)
