"""The `data` section of a study file or an exported config."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from tuner.config import openood
from tuner.config.catalog import CORRUPTION_SETS, DATASETS, EMBEDDING_SUFFIXES
from tuner.config.fields import (
    MAX_NAME_LENGTH,
    Name,
    NonNegativeInt,
    Number,
    Section,
    wrap_in_list,
)
from tuner.config.paths import PathResolver


class Source(Section):
    """A data set, by name or by path. A string is short for `{source: STRING}`."""

    source: str
    name: Name | None = None
    classes: Annotated[list[str], Field(min_length=1)] | None = None
    limit: Annotated[NonNegativeInt, Field(ge=10)] | None = None
    # The report averages the test sets of one group. It has no effect on any run.
    group: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_string(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @field_validator("source")
    @classmethod
    def _resolve_source(cls, source: str, info: ValidationInfo) -> str:
        resolver: PathResolver | None = info.context
        if not resolver or source in openood.SUITE_DATASETS:
            return source
        return resolver.resolve_name_or_path(source, DATASETS)

    @model_serializer(mode="wrap")
    def _serialize_compactly(self, serialize: SerializerFunctionWrapHandler) -> Any:
        has_options = self.name or self.classes or self.limit or self.group
        return serialize(self) if has_options else self.source

    @property
    def label(self) -> str:
        """The set's name in tables and metric keys, in the characters that MLflow allows."""
        stem = re.sub(r"\.(npz|csv|parquet)$", "", Path(self.source).name)
        default_name = "-".join([stem, *(self.classes or [])])[:MAX_NAME_LENGTH]
        return re.sub(r"[^\w.\- ]|^\.", "_", self.name or default_name)


SourceList = Annotated[list[Source], Field(fail_fast=True)]


class Data(Section):
    in_distribution: Source
    outliers: Source | None = None
    validation_ood: SourceList = []
    test_ood: SourceList = []
    corruptions: str | None = None
    # Paths, or the names of Hugging Face models.
    label_embeddings: list[str] | None = None
    image_size: Annotated[NonNegativeInt, Field(ge=4, le=1024)] | None = None
    validation_fraction: Annotated[Number, Field(gt=0, le=0.5)] = 0.1

    @field_validator("validation_ood", "test_ood", mode="before")
    @classmethod
    def _expand_suites(cls, value: Any, info: ValidationInfo) -> Any:
        resolver: PathResolver | None = info.context
        entries = wrap_in_list(value) or []
        if not resolver or not isinstance(entries, list):
            return entries
        expanded_entries = []
        for entry in entries:
            suite = isinstance(entry, str) and resolver.find_builtin_name(entry, openood.SUITES)
            if suite:
                expanded_entries += openood.expand_suite(suite, info.field_name == "test_ood")
            else:
                expanded_entries.append(entry)
        return expanded_entries

    @field_validator("validation_ood", "test_ood")
    @classmethod
    def _check_unique_labels(cls, sources: list[Source]) -> list[Source]:
        for label, count in Counter(source.label for source in sources).items():
            if count > 1:
                raise ValueError(
                    f"two sets are called '{label}'. Remove one, or write {{source: …, name: …}}."
                )
        return sources

    @field_validator("label_embeddings", mode="before")
    @classmethod
    def _wrap_embeddings(cls, value: Any) -> Any:
        return wrap_in_list(value)

    @field_validator("label_embeddings")
    @classmethod
    def _resolve_embeddings(
        cls, entries: list[str] | None, info: ValidationInfo
    ) -> list[str] | None:
        if not info.context or not entries:
            return entries
        return [_resolve_embedding(entry, info.context) for entry in entries]

    @field_validator("corruptions")
    @classmethod
    def _resolve_corruptions(cls, source: str | None, info: ValidationInfo) -> str | None:
        resolver: PathResolver | None = info.context
        if not resolver or not source:
            return source
        return resolver.resolve_name_or_path(source, CORRUPTION_SETS)

    @model_validator(mode="after")
    def _check_validation_sets(self) -> Self:
        if not self.validation_sets:
            raise ValueError("nothing to measure AUROC on. Add 'outliers' or 'validation_ood'.")
        return self

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        for source in self.in_distribution, self.outliers, *self.validation_ood:
            if source and source.group and source not in self.test_sets:
                raise ValueError(
                    f"'{source.label}' has a group, but only OOD test sets are grouped. "
                    "Move 'group' to its entry in 'test_ood'."
                )
        return self

    @property
    def validation_sets(self) -> list[Source]:
        if self.validation_ood:
            return self.validation_ood
        return [self.outliers] if self.outliers else []

    @property
    def test_sets(self) -> list[Source]:
        return self.test_ood or self.validation_sets


def _resolve_embedding(entry: str, resolver: PathResolver) -> str:
    has_path_syntax = entry.endswith(EMBEDDING_SUFFIXES) or entry.startswith(("/", "~", "."))
    if has_path_syntax or resolver.find_path(entry):
        return resolver.resolve_data_path(entry)
    return entry
