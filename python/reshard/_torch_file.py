"""torch.save, with the core writing the file."""

import io
import pickle
from typing import Any

import torch

from reshard import _core, _live
from reshard._errors import UnsupportedError
from reshard._options import StrPath


class _Pickler(pickle.Pickler):
    """Pickles as torch.save does, and collects the storages."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=2)
        self.storages: list[torch.Tensor] = []
        self._keys: dict[int, str] = {}
        self._classes: dict[int, type] = {}

    def persistent_id(self, value: Any) -> tuple[str, type, str, str, int] | None:
        if isinstance(value, torch.storage.TypedStorage):
            storage, count = value._untyped_storage, value._size()
            storage_class = getattr(torch, value._pickle_storage_type())
        elif isinstance(value, torch.UntypedStorage):
            storage, count, storage_class = value, value.nbytes(), torch.UntypedStorage
        else:
            return None
        if storage._cdata not in self._keys:
            self._keys[storage._cdata] = str(len(self.storages))
            as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self.storages.append(as_bytes)
        # torch.load would give all of them the first one's dtype.
        if count and self._classes.setdefault(storage._cdata, storage_class) is not storage_class:
            raise UnsupportedError("tensors that view one storage as two dtypes cannot be saved")
        location = torch.serialization.location_tag(storage)
        return "storage", storage_class, self._keys[storage._cdata], location, count


def save(value: object, path: StrPath) -> None:
    """The file appears whole and synced, or not at all."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(value)
    pickled = _live.as_tensor(stream.getbuffer())
    storages = [_live.view_of(storage) for storage in pickler.storages]
    _core.write_torch_file(path, _live.view_of(pickled), storages, True)
