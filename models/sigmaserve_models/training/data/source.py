"""The interface between a source of training images and the dataset. Sources stream; none loads all images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image


class DataEntry(NamedTuple):
    """A file or array row that may hold an image."""

    name: str
    decode_image: Callable[[str], Image.Image]  # Takes a PIL mode. Raises `InvalidImageError`.
    label: int = 0
    is_candidate: bool = True  # False if the file's name or location suggests that it is not training data.


@dataclass(frozen=True)
class DataSource:
    iter_entries: Callable[[], Iterator[DataEntry]]  # Every call yields the same order.
    labels: list[str]  # Class names by index.
    channels: int = 3

    def iter_shard(self, rank: int, world_size: int) -> Iterator[DataEntry]:
        """Yield a round-robin shard. Only candidates advance it, so caption files do not unbalance the shards."""
        index = 0
        for entry in self.iter_entries():
            if index % world_size == rank:
                yield entry
            index += entry.is_candidate
