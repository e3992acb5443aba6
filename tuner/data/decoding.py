"""Parallel decoding of image files. The result for a file is independent of all other files."""

import io
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from joblib import Parallel, delayed, parallel_config
from PIL import Image, ImageOps
from tqdm import tqdm

from tuner.data.formatting import MAX_LISTED_NAMES
from tuner.data.image_files import ImageInfo, convert_to_8_bits, open_image
from tuner.data.images import Shape, allocate_images, resize_image
from tuner.errors import BadInput, prefix_errors

# The first files are timed, to choose the chunk size and the number of processes.
TIMED_FILE_COUNT = 16
MAX_SERIAL_SECONDS = 2.0
CHUNK_SECONDS = 0.2
MAX_CHUNK_BYTES = 2**25
INFO_DTYPE = np.dtype([(name, np.int32) for name in ImageInfo._fields])
DARK_IMAGE_MESSAGE = (
    "uses under 1/16 of its value range, so it is either nearly black or has fewer bits than its "
    "format. Convert it to 8 bits."
)

ResizeFunction = Callable[[Image.Image, Shape], np.ndarray]


class EncodedImage(NamedTuple):
    """The content of an image file that is stored inside another file."""

    name: str
    content: bytes


type ImageFile = str | Path | EncodedImage


@dataclass(frozen=True)
class EmbeddedImages:
    """Images that can be read only in order. An image's signature changes with its content."""

    names: list[str]
    signatures: np.ndarray
    read_images: Callable[[], Iterator[EncodedImage]]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[EncodedImage]:
        return self.read_images()


type ImageList = Sequence[str] | EmbeddedImages


def get_image_names(files: ImageList) -> Sequence[str]:
    return files.names if isinstance(files, EmbeddedImages) else files


class DecodedImages(NamedTuple):
    """One row for each file. `info` has the fields of `ImageInfo`. A row in `errors` is zero."""

    images: np.ndarray
    info: np.ndarray
    errors: dict[int, str]

    def raise_errors(self) -> None:
        raise_decoding_errors(list(self.errors.values()))

    @classmethod
    def allocate(cls, file_count: int, shape: Shape) -> "DecodedImages":
        return cls(np.zeros((file_count, *shape), np.uint8), np.zeros(file_count, INFO_DTYPE), {})


def raise_decoding_errors(messages: list[str]) -> None:
    """Raise `BadInput` with the first few of `messages`, if there are any."""
    listed_messages = messages[:MAX_LISTED_NAMES]
    if len(messages) > MAX_LISTED_NAMES:
        listed_messages.append(f"{len(messages) - MAX_LISTED_NAMES} more files failed.")
    if messages:
        raise BadInput(" ".join(listed_messages))


def decode_image(source: BinaryIO | Image.Image, shape: Shape) -> np.ndarray:
    """Convert a file's content or an image in memory as `decode_files` converts a file."""
    if isinstance(source, Image.Image):
        image, is_dark = convert_to_8_bits(ImageOps.exif_transpose(source))
    else:
        image, info = open_image(source, max(shape[:2]))
        is_dark = info.is_dark
    if is_dark:
        raise BadInput(f"the image {DARK_IMAGE_MESSAGE}")
    return resize_image(image, shape)


def decode_files(files: Sequence[str | Path], shape: Shape) -> np.ndarray:
    """Decode all files, or raise `BadInput` at the first chunk in which one fails."""
    images = allocate_images(len(files), shape)
    for start, chunk in decode_in_chunks(files, len(files), shape):
        chunk.raise_errors()
        images[start : start + len(chunk.images)] = chunk.images
    return images


def decode_in_chunks(
    files: Iterable[ImageFile],
    file_count: int,
    shape: Shape,
    *,
    allow_dark: bool = False,
    resize: ResizeFunction | None = None,
) -> Iterator[tuple[int, DecodedImages]]:
    """Yield the index of each chunk's first file, and the chunk, in order.

    An image that is nearly black after conversion to 8 bits is an error, unless `allow_dark`.
    `resize` replaces `resize_image`, and receives JPEG files at full resolution.
    """
    Image.preinit()
    remaining_files = iter(files)
    first_files = list(itertools.islice(remaining_files, TIMED_FILE_COUNT))
    start_time = time.perf_counter()
    first_chunk = _decode_chunk(first_files, shape, allow_dark, resize)
    seconds_per_file = (time.perf_counter() - start_time) / TIMED_FILE_COUNT
    yield 0, first_chunk

    max_chunk_size = min(CHUNK_SECONDS / seconds_per_file, MAX_CHUNK_BYTES / math.prod(shape))
    chunk_size = max(1, int(max_chunk_size))
    starts = range(TIMED_FILE_COUNT, file_count, chunk_size)
    job_count = -1 if seconds_per_file * file_count > MAX_SERIAL_SECONDS else 1
    with parallel_config("loky", idle_worker_timeout=10):
        pool = Parallel(job_count, return_as="generator")
    chunks = pool(
        delayed(_decode_chunk)(chunk_files, shape, allow_dark, resize)
        for chunk_files in itertools.batched(remaining_files, chunk_size)  # noqa: B911
    )
    with tqdm(
        total=file_count,
        initial=len(first_chunk.images),
        desc="Decoding",
        unit=" images",
        delay=1,
        leave=False,
        disable=None,  # Shown only on a terminal.
    ) as progress:
        for chunk, start in zip(chunks, starts, strict=True):
            progress.update(len(chunk.images))
            yield start, chunk


def _decode_chunk(
    files: Sequence[ImageFile], shape: Shape, allow_dark: bool, resize: ResizeFunction | None
) -> DecodedImages:
    chunk = DecodedImages.allocate(len(files), shape)
    # Pillow warns about large images and malformed metadata, but decodes them.
    with warnings.catch_warnings(action="ignore"):
        for row, file in enumerate(files):
            try:
                pixels, info = _decode_file(file, shape, allow_dark, resize)
            except BadInput as error:
                chunk.errors[row] = str(error)
            except MemoryError:
                name = _get_name(file)
                chunk.errors[row] = f"{name} does not fit in memory when decoded. Scale it down."
            else:
                chunk.images[row], chunk.info[row] = pixels, info
    return chunk


def _get_name(file: ImageFile) -> str:
    return file.name if isinstance(file, EncodedImage) else str(file)


def _decode_file(
    file: ImageFile, shape: Shape, allow_dark: bool, resize: ResizeFunction | None
) -> tuple[np.ndarray, ImageInfo]:
    target_side = None if resize else max(shape[:2])
    if isinstance(file, EncodedImage):
        with prefix_errors(file.name):
            image, info = open_image(io.BytesIO(file.content), target_side)
    else:
        image, info = open_image(Path(file), target_side)
    if info.is_dark and not allow_dark:
        raise BadInput(f"{_get_name(file)} {DARK_IMAGE_MESSAGE}")
    return (resize or resize_image)(image, shape), info
