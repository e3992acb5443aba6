"""Decoding of image files, and the cache of decoded images."""

import io
import os
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from data_helpers import read_dataset, write_tree
from PIL import Image
from PIL.PngImagePlugin import putchunk

from tuner.data import decode_cache, decoding
from tuner.data.cache_directory import get_cache_directory
from tuner.data.listing import list_directory
from tuner.errors import BadInput

# Smooth, so that JPEG preserves it, and different under every rotation.
GRADIENT = np.add.outer(np.arange(16) * 10, np.arange(16) * 3).astype(np.uint8)
GRAY_SHAPE = (16, 16, 1)
ROTATION_EXIF = Image.Exif()
ROTATION_EXIF[0x0112] = 6


def create_image(array=GRADIENT):
    return Image.fromarray(array)


def write_png(path, size, bit_depth, color_type, rows):
    """Pillow cannot write 16-bit color, or a large image without allocating it."""
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        putchunk(file, b"IHDR", struct.pack(">2I5B", *size, bit_depth, color_type, 0, 0, 0))
        putchunk(file, b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
        putchunk(file, b"IEND")


def write_16_bit_gray(path, scale):
    create_image(GRADIENT.astype(np.uint16) * scale).save(path)


def write_16_bit_color(path, scale):
    pixels = np.dstack([GRADIENT.astype(np.uint16) * scale] * 3)
    write_png(path, (16, 16), 16, 2, [row.astype(">u2").tobytes() for row in pixels])


@pytest.fixture
def photos(tmp_path):
    write_tree(tmp_path / "photos", "a", "b", count=10)
    return tmp_path / "photos"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("OOD_TUNER_DATA", str(tmp_path / "cache"))
    return tmp_path / "cache/decoded"


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("gray.png", create_image(), {}),
        ("rgba.png", create_image().convert("RGBA"), {}),
        ("gray-alpha.png", create_image().convert("LA"), {}),
        ("palette.png", create_image().convert("P"), {}),
        ("palette.gif", create_image().convert("P"), {}),
        ("cmyk.jpeg", create_image().convert("CMYK"), {"quality": 98}),
        ("16-bit.png", create_image(GRADIENT.astype(np.uint16) * 257), {}),
        ("16-bit.TIF", create_image(GRADIENT.astype(">u2") * np.uint16(257)), {}),
        ("float.tiff", create_image(GRADIENT / np.float32(255)), {}),
        ("été 1.JPG", create_image(np.rot90(GRADIENT)), {"exif": ROTATION_EXIF, "quality": 98}),
        ("wide.png", create_image(np.pad(GRADIENT, ((0, 0), (8, 8)))), {}),
        ("tall.png", create_image(np.pad(GRADIENT, ((20, 20), (0, 0)))), {}),
        ("large.jpg", create_image().resize((800, 800), Image.Resampling.BILINEAR), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_each_format_decodes_to_the_original_pixels(tmp_path, name, image, options, channel_count):
    path, shape = tmp_path / name, (16, 16, channel_count)
    image.save(path, **options)
    (from_path,) = read_dataset(tmp_path, shape).train.inputs
    from_bytes = decoding.decode_image(io.BytesIO(path.read_bytes()), shape)
    with Image.open(path) as opened:
        from_memory = decoding.decode_image(opened, shape)
    np.testing.assert_array_equal(from_bytes, from_path)
    tolerance = 4 if path.suffix.lower() in (".jpg", ".jpeg") else 0
    for pixels in from_path, from_memory:
        assert np.abs(pixels.astype(int) - GRADIENT[..., None]).max() <= tolerance


def test_transparent_pixels_are_composited_on_white(tmp_path):
    drawing = Image.new("RGBA", (16, 16))
    drawing.putalpha(create_image())
    drawing.save(tmp_path / "drawing.png")
    (pixels,) = decoding.decode_files([tmp_path / "drawing.png"], GRAY_SHAPE)
    np.testing.assert_array_equal(pixels[..., 0], 255 - GRADIENT)


def test_an_exif_tag_of_the_wrong_type_does_not_prevent_rotation(tmp_path):
    tags = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    create_image(np.rot90(GRADIENT)).save(tmp_path / "photo.jpg", exif=exif, quality=98)
    (pixels,) = read_dataset(tmp_path, GRAY_SHAPE).train.inputs
    assert np.abs(pixels[..., 0].astype(int) - GRADIENT).max() <= 4


@pytest.mark.parametrize("name", ["stack.tif", "animation.gif"])
def test_a_file_with_several_frames_is_named(tmp_path, name):
    create_image().save(tmp_path / name, save_all=True, append_images=[create_image(~GRADIENT)])
    dataset = read_dataset(tmp_path, GRAY_SHAPE)
    np.testing.assert_array_equal(dataset.train.inputs[0, ..., 0], GRADIENT)
    assert dataset.warnings == [f"only the first frame is used of {name}."]


def test_one_different_image_determines_the_shape(photos):
    for path in photos.rglob("*.png"):
        Image.open(path).convert("L").save(path)
    assert read_dataset(photos).train.inputs.shape == (20, 4, 4, 1)
    create_image().convert("RGB").save(photos / "a/000b.png")
    assert read_dataset(photos).train.inputs.shape == (21, 32, 32, 3)


def test_16_bit_color_is_scaled_to_8_bits(tmp_path):
    write_16_bit_color(tmp_path / "scan.png", 257)
    (pixels,) = read_dataset(tmp_path, GRAY_SHAPE).train.inputs
    np.testing.assert_array_equal(pixels[..., 0], GRADIENT)


@pytest.mark.parametrize("write", [write_16_bit_gray, write_16_bit_color])
@pytest.mark.parametrize("scale", [1, 16])
def test_a_class_with_fewer_bits_than_its_format_is_refused_by_name(photos, write, scale):
    (photos / "xray").mkdir()
    write(photos / "xray/scan.png", scale)
    with pytest.raises(BadInput, match="xray: most images use under 1/16 of their value range"):
        read_dataset(photos)


def test_one_dark_image_is_named_in_training_and_an_error_in_scoring(photos):
    write_16_bit_gray(photos / "a/dark.png", 2)
    assert read_dataset(photos).warnings == ["nearly black in 8 bits: a/dark.png."]
    ((_, chunk),) = decoding.decode_in_chunks([photos / "a/dark.png"], 1, GRAY_SHAPE)
    assert "dark.png uses under 1/16 of its value range" in chunk.errors[0]


@pytest.mark.parametrize(
    ("name", "create", "message"),
    [
        ("empty.jpg", Path.touch, " is not a readable image"),
        ("phone.HEIC", Path.touch, " is not a readable image"),
        ("gone.png", lambda path: path.symlink_to("x"), " is a link to x"),
        ("huge.png", lambda path: write_png(path, (50_000, 50_000), 8, 2, []), " has over 178,956"),
        ("ct.tif", create_image(GRADIENT - np.int32(100)).save, ": has pixels from -100 to 95"),
        ("z.tif", create_image(GRADIENT / np.float32(50) - 2).save, ": has pixels from -2 to 1.9"),
    ],
)
def test_an_invalid_file_is_named_on_every_read(photos, name, create, message):
    create(photos / "b" / name)
    for _ in range(2):
        with pytest.raises(BadInput, match=name + message):
            read_dataset(photos)


def test_an_image_that_exceeds_the_address_space_limit_is_named(photos):
    write_png(photos / "a/scan.png", (13_000, 13_000), 8, 2, [bytes(3 * 13_000)])
    script = """
import pathlib, resource, sys
import psutil
from tuner.data.dataset import ReadOptions
from tuner.data.sources.directory import DirectoryReader
limit = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
DirectoryReader(pathlib.Path(sys.argv[1])).read(ReadOptions())
"""
    process = subprocess.run([sys.executable, "-c", script, photos], capture_output=True, text=True)
    last_line = process.stderr.splitlines()[-1]
    assert last_line.startswith("tuner.errors.BadInput")
    assert "scan.png does not fit in memory when decoded" in last_line


def test_parallel_decoding_equals_serial_decoding(photos, monkeypatch):
    files = list_directory(photos).images
    expected = decoding.decode_files(files, (8, 8, 3))
    monkeypatch.setattr(decoding, "MAX_SERIAL_SECONDS", 0)
    monkeypatch.setattr(decoding, "MAX_CHUNK_BYTES", 200)
    np.testing.assert_array_equal(decoding.decode_files(files, (8, 8, 3)), expected)


def test_only_changed_files_are_decoded_again(photos, monkeypatch):
    decoded_names = []

    def decode_and_record(files, file_count, shape, **options):
        files = list(files)
        decoded_names.extend(Path(file).name for file in files)
        return decoding.decode_in_chunks(files, file_count, shape, **options)

    def read_images():
        decoded_names.clear()
        return read_dataset(photos, (8, 8, 1)).train.inputs

    monkeypatch.setattr(decode_cache, "decode_in_chunks", decode_and_record)
    changed_path = photos / "b/z.bmp"
    create_image(GRADIENT[:8, :8]).save(changed_path)
    original = read_images()
    assert len(decoded_names) == 21
    np.testing.assert_array_equal(read_images(), original)
    assert not decoded_names

    # The same size and mtime, as after `cp -p` or `rsync`.
    mtime = changed_path.stat().st_mtime_ns
    create_image(GRADIENT[8:, 8:]).save(changed_path)
    os.utime(changed_path, ns=(mtime, mtime))
    (photos / "a/000.png").unlink()
    np.testing.assert_array_equal(read_images(), [*original[1:-1], GRADIENT[8:, 8:, None]])
    assert decoded_names == ["z.bmp"]


def test_swapped_directories_are_not_read_from_the_cache(tmp_path):
    for name, pixels in {"a": GRADIENT, "b": ~GRADIENT}.items():
        (tmp_path / name).mkdir()
        create_image(pixels).save(tmp_path / name / "1.bmp")
        os.utime(tmp_path / name / "1.bmp", (0, 0))
    original = read_dataset(tmp_path).train.inputs
    for old_name, new_name in "ac", "ba", "cb":
        (tmp_path / old_name).rename(tmp_path / new_name)
    np.testing.assert_array_equal(read_dataset(tmp_path).train.inputs, original[::-1])


def test_a_damaged_or_unwritable_cache_is_bypassed(photos, cache_directory, monkeypatch):
    expected = read_dataset(photos).train.inputs
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:1000])
    np.testing.assert_array_equal(read_dataset(photos).train.inputs, expected)
    monkeypatch.setenv("OOD_TUNER_DATA", str(entry))
    np.testing.assert_array_equal(read_dataset(photos).train.inputs, expected)


def test_orphaned_and_long_unused_entries_are_evicted(photos, cache_directory):
    def read_new_entry(directory, side):
        previous_entries = set(cache_directory.glob("*.npz"))
        read_dataset(directory, (side, side, 3))
        (entry,) = set(cache_directory.glob("*.npz")) - previous_entries
        return entry

    orphaned = read_new_entry(photos / "a", 4)
    unused, reused = read_new_entry(photos / "b", 4), read_new_entry(photos / "b", 5)
    interrupted, foreign = cache_directory / f".{'0' * 32}.draft", cache_directory / "mine.npz"
    for path in unused, reused, interrupted, foreign:
        path.touch()
        os.utime(path, (0, time.time() - decode_cache.MAX_UNUSED_SECONDS - 60))
    read_dataset(photos / "b", (5, 5, 3))
    assert orphaned.exists()
    (photos / "a").rename(photos / "c")
    added = read_new_entry(photos / "c", 4)
    assert set(cache_directory.iterdir()) == {reused, foreign, added}


def test_the_cache_size_is_bounded(photos, cache_directory, monkeypatch):
    monkeypatch.setattr(decode_cache, "MAX_CACHE_BYTES", 1)
    for side in range(4, 9):
        read_dataset(photos, (side, side, 3))
    assert len(list(cache_directory.iterdir())) == 2


@pytest.mark.parametrize("has_home", [True, False])
def test_without_a_usable_home_the_cache_is_private_and_temporary(photos, monkeypatch, has_home):
    for name in "OOD_TUNER_DATA", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    if has_home:
        monkeypatch.setenv("HOME", str(photos / "a/000.png/home"))  # Not even root can create it.
    else:
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(photos.parent))
    read_dataset(photos)
    directory = get_cache_directory("decoded")
    assert directory.parent.parent == photos.parent
    assert directory.parent.stat().st_mode & 0o777 == 0o700
    assert len(list(directory.glob("*.npz"))) == 1
