"""The `gguf` library's reader, without the metadata arrays that no weight depends on."""

import struct
from typing import Any

import gguf
import numpy as np

_ARRAY_HEADER, _STRING_HEADER = struct.Struct("<IQ"), struct.Struct("<Q")
_MAX_ARRAY_LENGTH = 8  # Enough for a tensor's shape.


class GgufReader(gguf.GGUFReader):  # type: ignore[misc]
    """The base class allocates arrays for each item of a vocabulary, and continues past the end of a corrupt file."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Return the field's byte count, its parts, the indices of its data in those, and its types."""
        if raw_type == gguf.GGUFValueType.ARRAY:
            item_type, item_count = _ARRAY_HEADER.unpack_from(self.data.data, orig_offs)
            if item_count > _MAX_ARRAY_LENGTH:
                end = self._skip_items(orig_offs + _ARRAY_HEADER.size, gguf.GGUFValueType(item_type), item_count)
                return end - orig_offs, [], [], [raw_type, item_type]
        return super()._get_field_parts(orig_offs, raw_type)

    def _skip_items(self, offset: int, item_type: gguf.GGUFValueType, item_count: int) -> int:
        """Return the offset after the items. An array of arrays raises KeyError."""
        if item_type == gguf.GGUFValueType.STRING:
            for _ in range(item_count):
                offset += _STRING_HEADER.size + _STRING_HEADER.unpack_from(self.data.data, offset)[0]
        else:
            offset += item_count * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
        if offset > len(self.data):
            raise ValueError(f"an array of {item_count} items exceeds the file")
        return offset
