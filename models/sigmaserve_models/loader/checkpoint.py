"""A diffusers checkpoint in a directory or on the Hugging Face Hub: its configs and its weight files."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import get_cached_repo_tree, snapshot_download

from sigmaserve_models.families.components import Config
from sigmaserve_models.utils.errors import SetupError, get_first_line

log = logging.getLogger(__name__)

# No later check would detect that one of these is missing, so the Hub cache must confirm that it has them all.
_OPTIONAL_PATTERNS = ["model_index.json", "tokenizer*/*", "processor/*"]
_CONFIG_PATTERNS = (*_OPTIONAL_PATTERNS, "*config.json", "*.safetensors.index*.json")
_PICKLE_ADVICE = (
    "Pickle files (.ckpt, .bin, .pt) can run code and are rejected. If you trust one, convert it with diffusers' "
    "save_pretrained, or load it yourself and pass the module to sigmaserve.library.OwnNetwork"
)
_VAE_ADVICE = "Set `vae` in --settings to a safetensors copy, such as stabilityai/sd-vae-ft-ema for DiT"
_TRUSTED_LIBRARIES = (None, "diffusers", "transformers", "stable_diffusion")


class MissingFileError(SetupError):
    """The checkpoint lacks a file. In the Hub cache, the cause may be an interrupted download."""


@dataclass(frozen=True)
class Checkpoint:
    """A diffusers directory. Each component has a subdirectory, except in older checkpoints, which are flat."""

    source: str
    directory: Path
    is_on_hub: bool = False  # If True, `directory` is a snapshot in the Hub cache.
    allow_download: bool = False

    @classmethod
    def open(cls, source: str, *, allow_download: bool) -> "Checkpoint":
        """Open a directory or a Hub id. `allow_download` downloads the configs and tokenizers, but no weights."""
        if not allow_download or Path(source).expanduser().exists():
            return cls.from_cache(source)
        log.info("Downloading %s", source)
        return cls(source, _download_files(source, _CONFIG_PATTERNS), is_on_hub=True, allow_download=True)

    @classmethod
    def from_cache(cls, source: str) -> "Checkpoint":
        """Open a directory or a cached Hub id, without network access."""
        path = Path(source).expanduser()
        if path.is_dir():
            return cls(source, path)
        if path.exists():
            raise SetupError(f"{source} is not a .safetensors or .gguf file. {_PICKLE_ADVICE}")
        try:
            directory = snapshot_download(source, allow_patterns=_OPTIONAL_PATTERNS, local_files_only=True)
        except hub_errors.HFValidationError:
            raise SetupError(f"{source} is neither a directory nor a Hugging Face id") from None
        except hub_errors.LocalEntryNotFoundError:
            raise MissingFileError(f"{source} is not downloaded") from None
        return cls(source, Path(directory), is_on_hub=True)

    def get_component_directory(self, component: str) -> Path:
        return self.directory / component if (self.directory / component).is_dir() else self.directory

    def read_config(self, component: str, filename: str = "config.json") -> Config:
        path = self.get_component_directory(component) / filename
        try:
            config = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise MissingFileError(f"{self.source} has no {filename} for its {component}") from None
        except ValueError as error:
            raise SetupError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(config, dict):
            raise SetupError(f"{path} is not a JSON object")
        if _requires_custom_code(config):
            raise SetupError(f"{path} requires custom code, which sigmaserve never runs")
        return config

    def read_model_index(self) -> Config:
        """Return model_index.json. A directory with only a UNet and a scheduler needs none."""
        exists = (self.directory / "model_index.json").exists()
        model_index = self.read_config(".", "model_index.json") if exists else {}
        return model_index or {"unet": ["diffusers", self.read_config("unet")["_class_name"]]}

    def find_weights(self, component: str, *, prefer_fp16: bool = False) -> list[Path]:
        """Return the component's safetensors shards, downloading one variant if none is complete.

        `prefer_fp16` only selects what is downloaded. Of the variants that are present, the default one is used
        at any precision, since the choice determines the weights hash.
        """
        default, fp16 = (self._list_shard_sets(component, suffix) for suffix in ("", ".fp16"))
        candidates = [paths for paths in (*default, *fp16) if all(map(self._was_downloaded, paths))]
        if self.allow_download:
            candidates += self._select_published(fp16 + default if prefer_fp16 else default + fp16)
        for paths in candidates:
            if self.allow_download:
                patterns = [str(path.relative_to(self.directory)) for path in paths]
                _download_files(self.source, patterns, revision=self.directory.name)
            if all(path.exists() for path in paths):
                return paths
        advice = f"{_VAE_ADVICE}. {_PICKLE_ADVICE}" if component == "vae" else _PICKLE_ADVICE
        raise MissingFileError(f"{self.source} has no complete safetensors weights for its {component}. {advice}")

    def _list_shard_sets(self, component: str, variant_suffix: str) -> list[list[Path]]:
        """Return the files that one variant would have, under the names of diffusers and of transformers."""
        directory, shard_sets = self.get_component_directory(component), []
        for stem in ("diffusion_pytorch_model", "model"):
            filenames = [f"{stem}{variant_suffix}.safetensors"]
            if (directory / (shard_index := f"{stem}.safetensors.index{variant_suffix}.json")).exists():
                filenames = sorted(set(self.read_config(component, shard_index)["weight_map"].values()))
            shard_sets.append([directory / filename for filename in filenames])
        return shard_sets

    def _select_published(self, shard_sets: list[list[Path]]) -> list[list[Path]]:
        """Skip the variants that the repository lacks, since a request for one logs a warning."""
        try:
            listing = get_cached_repo_tree(self.source, revision=self.directory.name)
        except hub_errors.CachedRepoTreeNotFoundError:  # Only a successful request stores the listing.
            return shard_sets
        published = {self.directory / file.path for file in listing}
        return [paths for paths in shard_sets if published.issuperset(paths)]

    def _was_downloaded(self, path: Path) -> bool:
        """A download also counts a file in another revision's snapshot, whose blob it links if that is unchanged."""
        if not self.allow_download:
            return path.exists()
        relative_path = path.relative_to(self.directory)
        return any((snapshot / relative_path).exists() for snapshot in self.directory.parent.iterdir())


def _requires_custom_code(config: Config) -> bool:
    components = (value for value in config.values() if isinstance(value, list) and len(value) == 2)
    is_pipeline = str(config.get("_class_name")).endswith("Pipeline")
    has_custom_component = is_pipeline and any(library not in _TRUSTED_LIBRARIES for library, _ in components)
    return has_custom_component or "auto_map" in config or isinstance(config.get("_class_name"), list)


def _download_files(repo_id: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(repo_id, allow_patterns=list(patterns), revision=revision))
    except hub_errors.GatedRepoError:
        raise SetupError(f"{repo_id} is gated: accept its terms on Hugging Face, and set HF_TOKEN") from None
    except hub_errors.RepositoryNotFoundError:
        raise SetupError(f"{repo_id} is neither a directory nor an accessible Hugging Face repository") from None
    except Exception as error:
        raise SetupError(f"{repo_id} is not a directory, and its download failed: {get_first_line(error)}") from None
