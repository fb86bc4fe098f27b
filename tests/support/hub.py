"""A Hugging Face Hub in a local directory, with an empty cache."""

import shutil

from huggingface_hub import snapshot_download
from huggingface_hub.utils import filter_repo_objects


class FakeHub:
    """Replaces the transfer of files. Lookups in the cache run huggingface_hub's own code."""

    def __init__(self, cache_directory, monkeypatch):
        self.cache_directory = cache_directory
        self.repositories = {}  # The directory of each id.
        self.revision = "a" * 40
        self.downloads = []  # Each path, relative to its repository. An unchanged file is downloaded once.
        self.request_count = 0
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_directory))
        monkeypatch.setattr("sigmaserve_models.loader.checkpoint.snapshot_download", self.download_snapshot)

    def get_downloaded_weights(self):
        return sorted(path for path in self.downloads if path.endswith(".safetensors"))

    def download_snapshot(self, repo_id, allow_patterns, revision=None, local_files_only=False):
        if local_files_only:
            return snapshot_download(repo_id, allow_patterns=allow_patterns, local_files_only=True)
        self.request_count += 1
        source, root = self.repositories[repo_id], self.cache_directory / f"models--{repo_id.replace('/', '--')}"
        snapshot = root / "snapshots" / (revision or self.revision)
        paths = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
        for path in filter_repo_objects(paths, allow_patterns=allow_patterns):
            if not any(root.glob(f"snapshots/*/{path}")):
                self.downloads.append(path)
            if not (snapshot / path).exists():
                (snapshot / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / path, snapshot / path)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs/main").write_text(snapshot.name)
        return str(snapshot)
