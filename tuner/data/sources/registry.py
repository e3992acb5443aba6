"""Selection of the reader for a source."""

from pathlib import Path

from tuner.config.openood import SUITE_DATASETS, SUITES
from tuner.data.dataset import DatasetReader
from tuner.data.sources.builtin import LOADERS, BuiltinReader
from tuner.data.sources.csv_list import CSV_SUFFIX, CsvReader
from tuner.data.sources.directory import DirectoryReader
from tuner.data.sources.npz import NpzReader
from tuner.data.sources.openood import OpenOodReader
from tuner.data.sources.parquet import ParquetReader, is_parquet_source


def create_reader(source: str) -> DatasetReader:
    """`source` is a data set's name, or a path."""
    if source in LOADERS:
        return BuiltinReader(source)
    if source in SUITES:
        return OpenOodReader(source)
    if source in SUITE_DATASETS:
        return OpenOodReader(*SUITE_DATASETS[source])
    path = Path(source)
    if is_parquet_source(path):
        return ParquetReader(path)
    if path.is_dir():
        return DirectoryReader(path)
    return CsvReader(path) if path.suffix.lower() == CSV_SUFFIX else NpzReader(path)
