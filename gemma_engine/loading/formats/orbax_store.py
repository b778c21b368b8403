"""The arrays of an Orbax checkpoint, read through TensorStore, its storage layer. Orbax itself needs JAX."""

from pathlib import Path
from typing import Any

import tensorstore

from gemma_engine.loading.formats.hf_config import read_json
from gemma_engine.loading.formats.tensors import require_bytes

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}  # by the name of an array's metadata file


def open_arrays(folder: Path) -> dict[str, tensorstore.TensorStore]:
    """Every array, unread, by its path in the tree. TensorStore reports damage as `ValueError`."""
    store: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
    if (folder / "manifest.ocdbt").exists():
        files = tensorstore.KvStore.open(store).result()
        manifest: Any = tensorstore.ocdbt.dump(files).result()
        _require_data(folder, files, manifest["versions"][-1]["root"]["location"])
        store = {"driver": "ocdbt", "base": store}
    keys = tensorstore.KvStore.open(store).result()
    # Older checkpoints leave out chunks of zeros. In the others, a missing chunk is damage.
    complete = read_json(folder / "_METADATA", optional=True).get("store_array_data_equal_to_fill_value")
    arrays = {}
    for key in keys.list().result():
        name, _, file = key.decode().rpartition("/")
        if file in _DRIVERS:
            spec = {"driver": _DRIVERS[file], "fill_missing_data_reads": not complete}
            arrays[name.replace(".", "/")] = tensorstore.open(spec, kvstore=keys / f"{name}/", read=True)
    return {name: opening.result() for name, opening in arrays.items()}


def _require_data(folder: Path, files: tensorstore.KvStore, location: str) -> None:
    """Check that the files hold every range that this node of the index points to."""
    node: Any = tensorstore.ocdbt.dump(files, location).result()
    for entry in node["entries"]:
        if "location" in entry:
            _require_data(folder, files, entry["location"])
        elif "indirect_value" in entry:
            _, base, name, offset, size = entry["indirect_value"].split(":")
            require_bytes(folder / (base + name), int(offset) + int(size))
