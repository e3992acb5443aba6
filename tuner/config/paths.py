"""Resolves the data set names and the relative paths in a study file or an exported config."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import format_choices, truncate_text

BUILTIN_PREFIX = "builtin:"


@dataclass(frozen=True)
class PathResolver:
    """The pydantic validation context of a user's file. Its methods raise `ValueError`.

    A stored recipe is validated without one, so that it still opens after its data is deleted.
    """

    base_directory: Path
    # A submitted file may name data that exists only on the cluster's head node.
    is_submitted: bool = False
    # `export` writes data paths as absolute paths, so a bare name there is a built-in data set.
    is_exported: bool = False

    def find_path(self, text: str) -> str | None:
        """Return the absolute path, if it exists."""
        path = self._to_absolute_path(text)
        return path if text and os.path.exists(path) else None  # noqa: PTH110

    def resolve_local_path(self, text: str) -> str:
        path = self.find_path(text)
        if not path:
            missing_path = self._to_absolute_path(text)
            raise ValueError(f"{missing_path} does not exist. Give a path relative to this file.")
        return path

    def resolve_data_path(self, text: str) -> str:
        if self.is_submitted and text and not self.find_path(text):
            return text if text.startswith(("/", "~")) else f"~/{text}"
        return self.resolve_local_path(text)

    def find_builtin_name(self, text: str, builtin_names: Collection[str]) -> str | None:
        """Return the name that `text` spells, ignoring case, spaces, `-` and `_`."""
        names = {_normalize_name(name): name for name in builtin_names}
        name = names.get(_normalize_name(text.removeprefix(BUILTIN_PREFIX)))
        if name and not self.is_exported and self.find_path(text):
            raise ValueError(
                f"'{text}' is ambiguous: it names a built-in data set and the path "
                f"{self.base_directory.absolute() / text}. Write './{text}' for the path, or "
                f"'{BUILTIN_PREFIX}{name}' for the built-in data set."
            )
        return name

    def resolve_name_or_path(self, text: str, builtin_names: Collection[str]) -> str:
        name = self.find_builtin_name(text, builtin_names)
        if name:
            return name
        try:
            return self.resolve_data_path(text)
        except ValueError:
            raise ValueError(
                f"'{truncate_text(text)}' is not a known name, and "
                f"{self._to_absolute_path(text)} does not exist. Give a path relative to this "
                f"file, or a name. {format_choices(text, builtin_names)}"
            ) from None

    def _to_absolute_path(self, text: str) -> str:
        # Unlike pathlib, os.path raises nothing for an overlong name or an unknown `~user`.
        return os.path.realpath(self.base_directory / os.path.expanduser(text))  # noqa: PTH111


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
