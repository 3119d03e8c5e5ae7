"""Obtain a verified local copy of a file that is pinned to a commit of a public repository."""

import hashlib
import logging
import os
import tempfile
from itertools import chain
from pathlib import Path

from jaxtca.errors import InputError

_BASE_URL = "https://raw.githubusercontent.com"
_SHA1_DIGIT_COUNT = 40

logger = logging.getLogger("jaxtca")


class FileUnavailableError(InputError):
    """The file is not in the directory `JAXTCA_DATA`, or could not be downloaded."""


def fetch_file(url_path: str, checksum: str) -> Path:
    """Return a verified local copy of the file, from `JAXTCA_DATA`, the cache or the network.

    Args:
        url_path: REPOSITORY/COMMIT/PATH.
        checksum: The file's SHA-256 or, where none is published, git's SHA-1 of the blob.

    Raises:
        InputError: If the file has the wrong checksum.
        FileUnavailableError: If it cannot be obtained.
    """
    from platformdirs import user_cache_path

    file_name = url_path.rpartition("/")[2]
    location = os.environ.get("JAXTCA_DATA") or _BASE_URL
    if location.startswith(("http://", "https://")):
        cached_path = user_cache_path("jaxtca") / "data" / file_name
        if not (cached_path.is_file() and _has_checksum(cached_path, checksum)):
            _download_file(f"{location.rstrip('/')}/{url_path}", checksum, cached_path)
        return cached_path
    upstream_url = f"{_BASE_URL}/{url_path}"
    directory = Path(location).expanduser()
    path = next(chain(directory.glob(file_name), directory.glob(f"*/{file_name}")), None)
    if path is None:
        raise FileUnavailableError(
            f"JAXTCA_DATA is {location}, which lacks {file_name}. Download {upstream_url}"
        )
    if not _has_checksum(path, checksum):
        raise InputError(f"{path} has the wrong checksum. Download {upstream_url}")
    return path


def _download_file(url: str, checksum: str, path: Path) -> None:
    """Download `url`, and move it to `path` only if it has the checksum."""
    import pooch

    def format_message(cause: str) -> str:
        return (
            f"Could not download {url} ({cause}). Without a network, copy that file into a "
            "directory and set the environment variable JAXTCA_DATA to it."
        )

    logger.info("Downloading %s to %s.", url, path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory) / path.name
            pooch.HTTPDownloader()(url, str(temporary_path), None)
            if not _has_checksum(temporary_path, checksum):
                raise InputError(format_message("wrong checksum"))
            temporary_path.replace(path)
    except OSError as error:  # includes network errors
        raise FileUnavailableError(format_message(type(error).__name__)) from error


def _has_checksum(path: Path, checksum: str) -> bool:
    digest = hashlib.sha256()
    if len(checksum) == _SHA1_DIGIT_COUNT:
        digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest() == checksum
