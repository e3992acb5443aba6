"""The files that are uploaded with a job: study files or configs, their code, and small data.

Each is in a directory named by its digest, so the head stores one copy however often it is sent.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tuner.config import plugins
from tuner.config.data import Source
from tuner.config.recipe import Setup

# Ray's dashboard accepts a request of at most 100 MiB.
MAX_DATA_BYTES = 90 * 2**20
# A zip entry has these bytes of headers, and its name twice.
ZIP_HEADER_BYTES = 128


class Bundle:
    def __init__(self, directory: Path, on_message: Callable[[str], None]) -> None:
        self.directory, self._on_message = directory, on_message
        self._remaining_bytes = MAX_DATA_BYTES
        self._head_paths: dict[str, str] = {}

    def add_setup(self, setup: Setup, filename: str) -> str:
        """Add a study or a recipe with the files that it names. Return its path in the bundle."""
        data = setup.data
        data_changes: dict[str, Any] = {
            "in_distribution": self._add_source(data.in_distribution),
            "validation_ood": [self._add_source(source) for source in data.validation_ood],
            "test_ood": [self._add_source(source) for source in data.test_ood],
        }
        if data.outliers:
            data_changes["outliers"] = self._add_source(data.outliers)
        if data.corruptions:
            data_changes["corruptions"] = self._add_data(data.corruptions)
        if data.label_embeddings:
            data_changes["label_embeddings"] = list(map(self._add_data, data.label_embeddings))
        changes: dict[str, Any] = {"data": data.model_copy(update=data_changes)}
        if setup.code:
            changes["code"] = [self._add_code(Path(file)) for file in setup.code]
        if setup.model.weights:
            weights = self._add_data(setup.model.weights)
            changes["model"] = setup.model.model_copy(update={"weights": weights})
        content = setup.model_copy(update=changes).to_yaml().encode()
        return f"{self._write_files({filename: content})}/{filename}"

    def _add_code(self, path: Path) -> str:
        if path.stem in plugins.PLUGINS:
            sources = plugins.PLUGINS[path.stem].sources
        else:
            _, sources = plugins.execute_code_file(path)  # A model factory.
        return self._copy_files(path, sources)

    def _add_source(self, source: Source) -> Source:
        return source.model_copy(update={"source": self._add_data(source.source)})

    def _add_data(self, source: str) -> str:
        """Return `source` as the head will see it. Only a path that exists here changes."""
        path = Path(source)
        if source not in self._head_paths and path.is_absolute() and path.exists():
            self._head_paths[source] = self._copy_data(path) or source
        return self._head_paths.get(source, source)

    def _copy_data(self, path: Path) -> str | None:
        """Return None if it exceeds the remaining size limit, or is a CSV file."""
        if path.is_file() and path.suffix.lower() == ".csv":
            self._on_message(f"{path} lists other files, so the head must have that path.")
            return None
        names, byte_count = [], 0
        for file in _walk_files(path):
            name = file.relative_to(path.parent).as_posix()
            if "/." in name:
                continue
            names.append(name)
            byte_count += file.stat().st_size + 2 * len(name) + ZIP_HEADER_BYTES
            if byte_count > self._remaining_bytes:
                self._on_message(f"{path} is too large to upload, so the head must have that path.")
                return None
        self._remaining_bytes -= byte_count
        return self._copy_files(path, names)

    def _copy_files(self, path: Path, names: Iterable[str]) -> str:
        """`names` are relative to `path.parent`. Return `path` relative to a bundled study file."""
        files = {name: (path.parent / name).read_bytes() for name in names}
        return f"../{self._write_files(files)}/{path.name}"

    def _write_files(self, files: dict[str, bytes]) -> str:
        """Return the name of the directory that they are written to."""
        digest = hashlib.sha256()
        for name, content in sorted(files.items()):
            digest.update(repr((name, len(content))).encode() + content)
        directory_name = digest.hexdigest()[:16]
        for name, content in files.items():
            path = self.directory / directory_name / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return directory_name


def _walk_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for directory, _, filenames in os.walk(path, followlinks=True):
        for filename in filenames:
            yield Path(directory, filename)
