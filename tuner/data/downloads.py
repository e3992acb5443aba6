"""Downloads into the cache, with a timeout and a checksum."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from tuner.data.cache_directory import CACHE_VARIABLE, get_cache_directory
from tuner.errors import BadInput
from tuner.redaction import format_one_line

READ_TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def lock_dataset_directory(name: str, archive_subdirectory: str = "") -> Iterator[Path]:
    """Yield the data set's cache directory, and translate any error in the block to `BadInput`.

    `archive_subdirectory` is where in that directory the original files belong.
    """
    directory = get_cache_directory(name)
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    # A read-only cache, such as a shared one, is usable if it is complete.
    is_writable = os.access(directory, os.W_OK)
    try:
        with FileLock(directory / ".lock") if is_writable else contextlib.nullcontext():
            yield directory
    except (BadInput, MemoryError):
        raise
    except Exception as error:
        if not is_writable:
            raise BadInput(
                f"could not download {name}, because {directory} is not writable. "
                f"Set {CACHE_VARIABLE} to a writable directory."
            ) from None
        raise BadInput(
            f"could not download {name} ({format_one_line(error)}). Check the network and try "
            f"again, or put the original files in {directory / archive_subdirectory}."
        ) from None


def download_file(urls: Sequence[str], path: Path, md5: str) -> None:
    """Download from the first of `urls` that works, unless `path` has the checksum already."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=READ_TIMEOUT_SECONDS)
    for url in urls:
        try:
            pooch.retrieve(url, f"md5:{md5}", path.name, path.parent, downloader=downloader)
        except (OSError, ValueError):
            if url == urls[-1]:
                raise
        else:
            return


def download_and_extract(name: str, dataset_class: Any) -> Path:
    """Return the directory of a pytorch-ood data set, whose own check passes a partial one."""
    from torchvision.datasets.utils import extract_archive

    with lock_dataset_directory(name) as directory:
        completion_marker = directory / ".unpacked"
        if not completion_marker.exists():
            archive = directory / dataset_class.filename
            md5 = getattr(dataset_class, "tgz_md5", None) or dataset_class.md5hash
            download_file([dataset_class.url], archive, md5)
            extract_archive(archive, directory)
            completion_marker.touch()
    return Path(directory, dataset_class.base_folder)
