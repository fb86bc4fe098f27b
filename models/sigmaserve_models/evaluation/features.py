"""The features of a directory or an .npz of images, from a pretrained vision model."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch.nn.functional import interpolate
from transformers import AutoModel, ImageProcessingMixin

from sigmaserve_models.evaluation.statistics import MIN_IMAGE_COUNT, FeatureSet
from sigmaserve_models.info import Pixels
from sigmaserve_models.training.data.archive import open_archive
from sigmaserve_models.training.data.directory import open_directory
from sigmaserve_models.training.data.source import DataEntry
from sigmaserve_models.utils.errors import SetupError, get_first_line
from sigmaserve_models.utils.files import create_staging_directory
from sigmaserve_models.utils.images import InvalidImageError

_CACHE_FORMAT = 1  # It changes whenever the same weights and pixels give other features.
_CHUNK_SIZE = 256  # Images in one cache file.
_BATCH_SIZES = {"cpu": 16, "cuda": 128}  # On a CPU, a larger batch overflows the caches.


class ImageSet:
    """IMAGES, as for `train`. A file without an image's suffix is ignored."""

    def __init__(self, path: Path, names: Container[str] | None = None) -> None:
        """`names` selects files by their relative paths. Raise `SetupError` if there are too few images."""
        self._path, self._names = path, names
        self._source = (open_directory if path.is_dir() else open_archive)(path, classes=False)
        self.count = sum(1 for _ in self._iter_entries())
        check_image_count(self.count, str(path))

    def iter_pixels(self, max_side: int) -> Iterator[Pixels]:
        """Yield the center square of each image, reduced to at most `max_side`."""
        for entry in self._iter_entries():
            try:
                image = entry.decode_image("RGB")
            except InvalidImageError as error:
                raise SetupError(f"{self._path / entry.name} {error}. Replace or remove it") from None
            side = min(*image.size, max_side)
            yield np.array(ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC))

    def _iter_entries(self) -> Iterator[DataEntry]:
        entries = (entry for entry in self._source.iter_entries() if entry.is_candidate)
        return (entry for entry in entries if self._names is None or entry.name in self._names)


class FeatureExtractor:
    """A Hub model's pooled output, in fp32."""

    def __init__(self, name: str, resolution: int | None = None, device: str = "cpu") -> None:
        """`resolution` defaults to the model's own. Raise `SetupError` if the model cannot be used."""
        self.name, self._device = name, torch.device(device)
        try:
            config, _ = ImageProcessingMixin.get_image_processor_dict(name)
            model, loading = AutoModel.from_pretrained(
                name, use_safetensors=True, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            self.resolution = resolution or _get_resolution(config)
            self.network = getattr(model, "vision_model", model).to(device)
            # A classifier's checkpoint has no pooler, which would get random weights. Its class token serves instead.
            self._uses_class_token = bool(loading["missing_keys"])
            if missing := [key for key in loading["missing_keys"] if "pooler" not in key]:
                raise ValueError(f"its checkpoint lacks {missing[0]}")
            self._mean, self._std = (
                torch.tensor(config[key], device=device).reshape(-1, 1, 1) for key in ("image_mean", "image_std")
            )
            self.dimension = self._encode_batch([np.zeros((1, 1, 3), np.uint8)]).shape[1]
        except Exception as error:  # The Hub client and each model class raise their own types.
            raise SetupError(f"Cannot use {name} for features: {get_first_line(error)}") from error
        self._digest = hashlib.sha256(f"{_CACHE_FORMAT} {self.resolution} {self._mean} {self._std}".encode())
        for key, tensor in self.network.state_dict().items():
            if not (self._uses_class_token and "pooler" in key):
                self._digest.update(tensor.cpu().numpy().tobytes())

    def describe(self) -> str:
        return f"{self.name} at {self.resolution} px"

    def extract_features(
        self, images: ImageSet, cache_dir: Path | None = None, advance: Callable[[int], None] = lambda count: None
    ) -> FeatureSet:
        """With `cache_dir`, features are stored under the hash of their pixels, so an interrupted call resumes."""
        features = np.empty((images.count, self.dimension), np.float32)
        pixels = images.iter_pixels(self.resolution)
        for start in range(0, images.count, _CHUNK_SIZE):
            chunk = list(itertools.islice(pixels, _CHUNK_SIZE))
            rows = self._load_or_encode(chunk, cache_dir) if cache_dir else self._encode_chunk(chunk)
            features[start : start + _CHUNK_SIZE] = rows
            advance(len(chunk))
        return FeatureSet(features)

    def _load_or_encode(self, chunk: list[Pixels], cache_dir: Path) -> NDArray[np.float32]:
        digest = self._digest.copy()
        for pixels in chunk:
            digest.update(f"{pixels.shape}".encode() + pixels.tobytes())
        path = cache_dir / f"{digest.hexdigest()}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(path))
        features = self._encode_chunk(chunk)
        with contextlib.suppress(OSError), create_staging_directory(cache_dir) as staging:  # It is only a cache.
            np.save(staging / path.name, features)
            (staging / path.name).replace(path)
        return features

    def _encode_chunk(self, chunk: list[Pixels]) -> NDArray[np.float32]:
        size = _BATCH_SIZES[self._device.type]
        return np.concatenate([self._encode_batch(chunk[start : start + size]) for start in range(0, len(chunk), size)])

    @torch.inference_mode()
    def _encode_batch(self, batch: list[Pixels]) -> NDArray[np.float32]:
        runs = (np.stack(list(run)) for _, run in itertools.groupby(batch, len))  # Of images with one size.
        images = (torch.from_numpy(run).to(self._device).permute(0, 3, 1, 2) / 255 for run in runs)
        resized = torch.cat([interpolate(each, self.resolution, mode="bicubic") for each in images])
        output = self.network(pixel_values=(resized.clamp(0, 1) - self._mean) / self._std)
        features = output.last_hidden_state[:, 0] if self._uses_class_token else output.pooler_output
        return np.asarray(features.flatten(1).cpu().numpy())


def check_image_count(count: int, subject: str) -> None:
    if count < MIN_IMAGE_COUNT:
        raise SetupError(f"{subject} has {count} images, but KID, precision and recall need at least {MIN_IMAGE_COUNT}")


def _get_resolution(config: dict[str, Any]) -> int:
    size = config.get("crop_size") or config["size"]
    return int(min(size.values()) if isinstance(size, dict) else size)
