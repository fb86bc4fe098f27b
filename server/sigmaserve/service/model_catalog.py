"""The names that requests may give as `model`: those of the command line, and the contents of `--model-dir`."""

import asyncio
import contextlib
from dataclasses import replace
from pathlib import Path

from sigmaserve.config import ServerConfig
from sigmaserve.errors import ModelNotFoundError, sanitize_text
from sigmaserve.executor.model_entry import ModelEntry, get_model_paths
from sigmaserve.executor.model_registry import ModelRegistry
from sigmaserve.service.inputs.aliases import find_name, normalize_name, suggest_choices
from sigmaserve.tenant import Tenant
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.file_hashes import FileIdentity, get_file_identity
from sigmaserve_models.utils.named_files import list_models, match_names

_MAX_NAME_LENGTH = 4096  # That of a path.


class ModelCatalog:
    """The directory is read in a thread, and only for a listing or for a name that is not loaded.

    A name is matched among the tenant's models alone, so any other is indistinguishable from an unknown one.
    """

    def __init__(self, config: ServerConfig, registry: ModelRegistry) -> None:
        self._config = config
        self._registry = registry
        self._default_names: dict[str, str] = {}  # In the directory, by tenant. Adding a file must not change one.

    def find_available(self, name: str | None, tenant: Tenant) -> ModelEntry | None:
        """Return the entry that `name` selects if it is loaded, and if that is certain without reading a directory."""
        if name is None:
            name = self._find_default_name(tenant)
        elif not self._config.model_dir:
            name = self._match_name(name, tenant, {})
        is_available = name and self._registry.is_available(name) and tenant.allows_name("models", name)
        return self._registry.entries[name] if name and is_available else None

    async def find_entry(self, name: str | None, tenant: Tenant) -> ModelEntry:
        """Return the entry that `name` selects. If its files have changed, forget its last failure."""
        if entry := self.find_available(name, tenant):
            return entry
        files = await self._scan_directory()
        name = self._match_name(name, tenant, files)
        spec = self._get_spec(name, files)
        file_state = await asyncio.to_thread(_read_file_state, spec)
        entry = self._registry.entries.setdefault(name, ModelEntry(name, spec))
        if self._registry.get_state(entry) in ("unloaded", "failed") and file_state != entry.file_state:
            entry.spec, entry.file_state, entry.error = spec, file_state, None
        return entry

    async def find_name(self, name: str | None, tenant: Tenant) -> str:
        """Return the served name that `name` selects."""
        return self._match_name(name, tenant, await self._scan_directory())

    async def list_entries(self, tenant: Tenant) -> list[ModelEntry]:
        """Return the tenant's models, its default first."""
        await self._scan_directory()
        return [self._registry.entries[name] for name in self._get_names(tenant)]

    async def _scan_directory(self) -> dict[str, Path]:
        """Return the directory's models by name, and make the registry's entries match them."""
        if not (directory := self._config.model_dir):
            return {}
        files = await asyncio.to_thread(list_models, directory)
        entries = self._registry.entries
        for name in files.keys() - entries.keys():
            entries[name] = ModelEntry(name, self._get_spec(name, files))
        for name in entries.keys() - files.keys() - self._config.models.keys():
            # A loaded model outlives its file.
            if self._registry.get_state(entries[name]) in ("unloaded", "failed") and not entries[name].waiting_leases:
                del entries[name]
        return files

    def _find_default_name(self, tenant: Tenant) -> str | None:
        """Return the tenant's first model on the command line, or else the one chosen for it from the directory."""
        for name in (*self._config.models, self._default_names.get(tenant.name)):
            if name in self._registry.entries and tenant.allows_name("models", name):
                return name
        return None

    def _get_names(self, tenant: Tenant) -> list[str]:
        """Return the tenant's models, its default first. If it has no default yet, the first by name becomes it."""
        all_names = dict.fromkeys([*self._config.models, *sorted(self._registry.entries, key=str.casefold)])
        if not (names := [name for name in all_names if tenant.allows_name("models", name)]):
            return []
        default_name = self._default_names[tenant.name] = self._find_default_name(tenant) or names[0]
        return list(dict.fromkeys([default_name, *names]))

    def _get_spec(self, name: str, files: dict[str, Path]) -> ModelSpec:
        if name in self._config.models or name not in files:
            return self._registry.entries[name].spec
        return replace(
            self._config.model_settings.get(name.casefold(), self._config.default_spec), source=str(files[name])
        )

    def _match_name(self, name: str | None, tenant: Tenant, files: dict[str, Path]) -> str:
        if name in self._registry.entries and tenant.allows_name("models", name):
            return name
        if not (names := self._get_names(tenant)):
            reason = "its --model-dir is empty" if tenant.models is None else "none matches `models` of this API key"
            raise ModelNotFoundError(f"The server has no model: {reason}.")
        if name is None:
            return names[0]
        if configured_name := find_name(name, [each for each in names if each in self._config.models]):
            return configured_name
        matches = []
        if len(name) <= _MAX_NAME_LENGTH:
            matches = match_names(name, {each: files[each] for each in names if each in files}) or [
                each for each in names if normalize_name(each) == normalize_name(name)
            ]
        if len(matches) == 1:
            return matches[0]
        problem = "Ambiguous" if matches else "Unknown"
        raise ModelNotFoundError(f"{problem} model {sanitize_text(name)}. {suggest_choices(name, matches or names)}")


def _read_file_state(spec: ModelSpec) -> dict[Path, FileIdentity]:
    """Return a value that changes whenever one of the model's local files does."""
    state = {}
    for root in get_model_paths(spec):
        for path in (root, *root.rglob("*")):
            with contextlib.suppress(OSError):
                state[path] = get_file_identity(path)
    return state
