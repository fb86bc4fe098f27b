"""A run's files: the servable model at `--out`, and the resume state in a directory beside it."""

import contextlib
import os
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sigmaserve_models.loader.trained import Header, read_header
from sigmaserve_models.utils.errors import SetupError, check_settings_unchanged
from sigmaserve_models.utils.files import TEMPORARY_SUFFIX, atomic_write, get_temporary_path

RUN_DIRECTORY_SUFFIX = ".training"
_SAFETENSORS_TEMPORARIES = ".tmp??????"


class CheckpointStore:
    """Reads and writes checkpoints. Both files are safetensors with a `Header` in their metadata."""

    def __init__(self, model_path: Path) -> None:
        if model_path.suffix != ".safetensors":
            raise SetupError(f"--out must end in .safetensors; got {model_path}")
        self.model_path = model_path
        self.run_directory = model_path.with_suffix(RUN_DIRECTORY_SUFFIX)
        self.skipped_path = self.run_directory / "skipped.txt"
        self._state_path = self.run_directory / "state.safetensors"

    def check_ownership(self, settings: dict[str, object] | None = None) -> None:
        """Raise `SetupError` if an existing file was not written by `train`, or with other `settings`."""
        for path in filter(os.path.lexists, (self.model_path, self._state_path)):
            header = read_header(path)
            if header is None:
                raise SetupError(f"{path} exists and was not written by sigmaserve train; choose another --out")
            if settings is not None:
                check_settings_unchanged(header.settings, settings, str(path))

    def load(self, settings: dict[str, object]) -> tuple[int, dict[str, Tensor] | None]:
        """Return the last checkpoint's step and resume state. A new or finished run has no state."""
        self.check_ownership(settings)
        model_header = read_header(self.model_path)
        if model_header and model_header.step == model_header.settings["steps"]:
            return model_header.step, None
        if state_header := read_header(self._state_path):
            return state_header.step, load_file(self._state_path)
        if model_header:
            raise SetupError(f"{self.model_path} is partially trained but lacks {self._state_path}; pass it as --init")
        return 0, None

    def save(self, header: Header, weights: dict[str, Tensor], state: dict[str, Tensor]) -> None:
        """Write the servable `weights` and, unless this is the last step, the resume `state`."""
        self.check_ownership(header.settings)  # Another file may have been moved there since the run started.
        if header.step < header.settings["steps"]:
            self._save_tensors(self._state_path, header, state)
        self._save_tensors(self.model_path, header, weights)

    def save_skipped_files(self, descriptions: list[str]) -> None:
        """Write one line for each skipped file, or remove the list if there are none."""
        if not descriptions:
            self.skipped_path.unlink(missing_ok=True)
            return
        with atomic_write(self.skipped_path, durable=False) as temporary_path:
            temporary_path.write_text("\n".join(descriptions) + "\n", encoding="utf-8")

    def remove_state(self) -> None:
        self._state_path.unlink(missing_ok=True)

    def remove_temporary_files(self) -> None:
        """Remove what a killed run was writing. The caller must hold the lock on `run_directory`."""
        paths = [*self.run_directory.glob(f".*{TEMPORARY_SUFFIX}"), *self.run_directory.glob(_SAFETENSORS_TEMPORARIES)]
        for path in (*paths, get_temporary_path(self.model_path)):
            with contextlib.suppress(OSError):
                path.unlink()

    def _save_tensors(self, path: Path, header: Header, tensors: dict[str, Tensor]) -> None:
        # safetensors writes to a random name beside its target, which is safe to remove only in `run_directory`.
        staging_path = get_temporary_path(self.run_directory / "tensors")
        with atomic_write(path) as temporary_path:
            contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
            try:
                save_file(contiguous, staging_path, header.to_metadata())
            except SafetensorError as error:
                raise OSError(str(error)) from None
            shutil.move(staging_path, temporary_path)
            # safetensors creates the file with mode 0600, but the server may run as another user.
            temporary_path.chmod(path.parent.stat().st_mode & 0o644)
