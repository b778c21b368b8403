"""A model as plain files in a folder, to be carried to a machine that has no network."""

import filecmp
import shutil
from collections.abc import Callable
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.detect import is_orbax
from gemma_engine.loading.formats.gguf_names import companions, list_folder, published_folder, split_parts
from gemma_engine.loading.formats.ollama_model import blobs_of, is_manifest
from gemma_engine.system.memory import GIB
from gemma_engine.text.loading import tokenizer_files

_CHUNK_BYTES = 16 << 20


class Copy:
    """Of what `fetch` gave, with any tower and drafter, into a folder of its own. Links become files."""

    def __init__(self, source: Path, folder: Path) -> None:
        root, files = _files_of(source)
        self.place = folder / source.relative_to(root)  # to serve it from
        self._folder = folder
        targets = {folder / file.relative_to(root): file for file in files}
        self._missing = {target: file for target, file in targets.items() if not _is_copied(file, target)}

    @property
    def missing_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._missing.values())

    def make(self, on_bytes: Callable[[int], object]) -> None:
        """A file appears whole or not at all, so an interrupted copy can be made again."""
        self._folder.mkdir(parents=True, exist_ok=True)
        if self.missing_bytes > (free := shutil.disk_usage(self._folder).free):
            raise ModelError(
                f"Too little disk: {self._folder} needs {self.missing_bytes / GIB:.1f} GiB, "
                f"and has {free / GIB:.1f} GiB free."
            )
        for target, file in self._missing.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{target.name}.partial")
            with file.open("rb") as original, partial.open("wb") as copy:
                while chunk := original.read(_CHUNK_BYTES):
                    on_bytes(copy.write(chunk))
            partial.replace(target)


def _files_of(source: Path) -> tuple[Path, list[Path]]:
    """And the folder within which their layout matters."""
    if is_manifest(source):
        return source.parents[4], [*blobs_of(source), source]
    if source.is_dir():
        files = [path for path in source.rglob("*") if path.is_file()]
        files = [path for path in files if not path.relative_to(source).parts[0].startswith(".")]
        if is_orbax(source) and not any(file.is_file() for file in tokenizer_files(source)):
            return source.parent, [*filter(Path.is_file, tokenizer_files(source.parent)), *files]
        has_own_weights = any(path.suffix == ".safetensors" for path in files)
        return source, [path for path in files if not (has_own_weights and path.suffix == ".gguf")]
    root = published_folder(source)
    name = source.relative_to(root).as_posix()
    return root, [root / each for each in (*companions(list_folder(root), name), *split_parts(name))]


def _is_copied(file: Path, target: Path) -> bool:
    if target.exists() and not filecmp.cmp(file, target, shallow=False):
        raise ModelError(
            f"{target} is there already, with other contents. Remove it, or choose another folder."
        )
    return target.exists()
