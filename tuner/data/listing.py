"""A listing of everything below a directory: each entry is an image, ignored, or an error."""

import os
from dataclasses import dataclass, field
from pathlib import Path

# Pillow cannot decode the last two. They are listed so that they are errors, not ignored.
IMAGE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".dib", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".mpo", ".pbm", ".pcx", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".tif", ".tiff"),
    *(".webp", ".heic", ".heif"),
)
# Written by operating systems, archivers and file servers. Compared in lower case.
SYSTEM_NAMES = frozenset(
    {
        *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "lost+found"),
        *("$recycle.bin", "system volume information"),
        *("@eadir", "@recycle", "@recently-snapshot", "#recycle", "#snapshot", "~snapshot"),
    }
)
# A directory that has all the entries of one of these sets was written by this program.
OUTPUT_SIGNATURES = (
    {".ood-tuner-report"},
    {"index.html", "tables", "figures"},
    {"mlflow.db"},
    {"MLmodel"},
)

HIDDEN = "hidden or system entry"
NOT_AN_IMAGE = "not a supported image format"
OWN_OUTPUT = "output of ood-tuner"


@dataclass(frozen=True)
class Listing:
    """Every file is in exactly one field, by its own path or by that of a directory above it.

    `ignored` maps a path to `HIDDEN`, `NOT_AN_IMAGE` or `OWN_OUTPUT`. `errors` maps a path that
    may hold images, but cannot be read, to a message that names it. `directories` has every
    directory that was listed, with or without images, below the root.
    """

    images: list[str] = field(default_factory=list)
    ignored: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    directories: list[str] = field(default_factory=list)


def list_directory(directory: str | Path) -> Listing:
    """List `directory` recursively, following symbolic links, depth first in order of name."""
    listing = Listing()
    _add_directory(listing, str(directory), ancestors=())
    return listing


def _add_directory(listing: Listing, directory: str, ancestors: tuple[Path, ...]) -> None:
    real_path = Path(directory).resolve()
    if real_path in ancestors:
        listing.errors[directory] = f"{directory} is a link to a directory above it. Remove it."
        return
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        listing.errors[directory] = _format_os_error(directory, error)
        return
    if ancestors:
        names = {entry.name for entry in entries}
        if any(signature <= names for signature in OUTPUT_SIGNATURES):
            listing.ignored[directory] = OWN_OUTPUT
            return
        listing.directories.append(directory)
    for entry in entries:
        try:
            _add_entry(listing, entry, (*ancestors, real_path))
        except OSError as error:
            listing.errors[entry.path] = _format_os_error(entry.path, error)


def _add_entry(listing: Listing, entry: os.DirEntry[str], ancestors: tuple[Path, ...]) -> None:
    name = entry.name.lower()
    if name.startswith(".") or name in SYSTEM_NAMES:
        listing.ignored[entry.path] = HIDDEN
    elif entry.is_dir():
        _add_directory(listing, entry.path, ancestors)
    elif entry.is_file() and name.endswith(IMAGE_SUFFIXES):
        listing.images.append(entry.path)
    elif entry.is_symlink() and not Path(entry.path).exists():
        listing.errors[entry.path] = (
            f"{entry.path} is a link to {Path(entry.path).readlink()}, which does not exist. "
            "Restore the target, or remove the link."
        )
    else:
        listing.ignored[entry.path] = NOT_AN_IMAGE


def _format_os_error(path: str, error: OSError) -> str:
    return f"{path} cannot be read ({error.strerror}). Make it readable, or remove it."
