import warnings

import pytest

from reshard import _live


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    warnings.filterwarnings("ignore", message=".*(ComplexHalf|TypedStorage)")
    warnings.filterwarnings("ignore", message="found the files of 3 ranks")


@pytest.fixture(params=["host", "device"])
def memory(request, monkeypatch):
    """As "device", CPU tensors take the path of a GPU's, through a tiny buffer."""
    if request.param == "device":
        monkeypatch.setattr(_live, "is_in_host_memory", lambda tensor: False)
        monkeypatch.setattr(_live, "HOST_BUFFER_BYTES", 48)
