"""A download that goes on where it stopped, even in a later run. huggingface_hub keeps no partial file."""

import hashlib
from pathlib import Path

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers

from gemma_engine.errors import DownloadError

SMALLEST_BYTES = 64 << 20  # a smaller file is soon fetched again


def fetch_blob(url: str, size: int, blobs: Path) -> None:
    """Put the file where `hf_hub_download` will find it, and so only link it."""
    if not SMALLEST_BYTES <= size <= constants.MAX_HTTP_DOWNLOAD_SIZE:  # a larger one needs Xet
        return
    etag = Path(huggingface_hub.get_hf_file_metadata(url).etag or "").name
    if not etag:
        return
    blob = blobs / etag
    partial = blobs / f"{etag}.incomplete"
    blobs.mkdir(parents=True, exist_ok=True)
    # The library's own lock for this file, since replicas on one node all want it at once.
    with FileLock(blobs.parents[1] / ".locks" / blobs.parent.name / f"{etag}.lock"):
        if blob.exists():
            return
        with partial.open("ab") as file:
            if file.tell() < size:
                http_get(url, file, resume_size=file.tell(), headers=build_hf_headers(), expected_size=size)
        if not _is_intact(partial, size, etag):
            partial.unlink()
            raise DownloadError(f"{url} arrived damaged. Check the network and the disk.")
        partial.replace(blob)


def _is_intact(path: Path, size: int, etag: str) -> bool:
    """On the hub, a large file's etag is its SHA-256. A mirror's may be something else."""
    with path.open("rb") as file:
        is_sha256 = len(etag) == 64
        return path.stat().st_size == size and (
            not is_sha256 or hashlib.file_digest(file, "sha256").hexdigest() == etag
        )
