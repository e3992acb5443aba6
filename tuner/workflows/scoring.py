"""The `score` command: a class, an OOD score and a verdict for each input."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.data.decoding import EmbeddedImages
from tuner.data.images import Shape
from tuner.data.listing import NOT_AN_IMAGE, Listing
from tuner.data.score_inputs import (
    ArraySource,
    InputChunk,
    ScoreInput,
    find_score_input,
    iterate_array_chunks,
    iterate_image_chunks,
)
from tuner.errors import BadInput, Unfinished
from tuner.evaluation.exported_model import ExportedModel
from tuner.tracking.reader import download_artifact
from tuner.tracking.store import Store

COLUMNS = ("image", "class", "ood_score", "verdict")
RUN_ID_PATTERN = re.compile(r"[0-9a-f]{32}")
RUN_ID_HINT = "Give the id of a search's winner or of a final run, and the --store that holds it."

Row = dict[str, Any]


@dataclass(frozen=True)
class Scores:
    """`rows` has one dict per input, with the keys in `COLUMNS`.

    `unreadable` has a message for each row with the verdict `unreadable`.
    """

    score: str
    threshold: float | None
    rows: list[Row]
    unreadable: list[str]
    summary: str

    def __repr__(self) -> str:
        return f"<Scores: {self.summary}>"


def score_images(model: str, paths: Sequence[Path], store: Store) -> Scores:
    """`model` is an exported model's directory, or a run id in `store`."""
    inputs = [find_score_input(path) for path in paths]
    exported_model = load_exported_model(model, store)
    metadata = exported_model.metadata
    shape = metadata.inputs.source.shape
    if len(shape) != 3 and not all(isinstance(each, ArraySource) for each in inputs):
        raise BadInput(f"{model}: was trained on feature vectors, not images. Give an .npz file.")
    rows: dict[str, Row] = {}
    errors: dict[str, str] = {}
    multi_frame_count = 0
    for chunk in _iterate_chunks(inputs, shape):
        rows |= _score_chunk(exported_model, chunk)
        errors |= {chunk.names[index]: message for index, message in chunk.errors.items()}
        multi_frame_count += chunk.multi_frame_count
    for listing in _select_listings(inputs):
        errors.update(listing.errors)
        for file in listing.errors:
            rows.setdefault(file, _create_row(file, None, None, "unreadable"))
        for file, reason in listing.ignored.items():
            if reason == NOT_AN_IMAGE:
                rows.setdefault(file, _create_row(file, None, None, "skipped"))
    summary = _format_summary(exported_model, Counter(row["verdict"] for row in rows.values()))
    if multi_frame_count:
        summary += f" Scored by their first frame only: {multi_frame_count}."
    return Scores(
        metadata.score, metadata.threshold, list(rows.values()), list(errors.values()), summary
    )


def _select_listings(inputs: Sequence[ScoreInput]) -> list[Listing]:
    return [each for each in inputs if isinstance(each, Listing)]


def _iterate_chunks(inputs: Sequence[ScoreInput], shape: Shape) -> Iterator[InputChunk]:
    """Image files come first: they are decoded together, each once."""
    files = dict.fromkeys(file for listing in _select_listings(inputs) for file in listing.images)
    yield from iterate_image_chunks(list(files), shape)
    for score_input in inputs:
        if isinstance(score_input, ArraySource):
            yield from iterate_array_chunks(score_input.source, shape)
        elif isinstance(score_input, EmbeddedImages):
            yield from iterate_image_chunks(score_input, shape)


def _score_chunk(model: ExportedModel, chunk: InputChunk) -> dict[str, Row]:
    columns = model.predict(chunk.rows).to_columns().values()
    rows = {}
    for index, (name, *values) in enumerate(zip(chunk.names, *columns, strict=True)):
        if index in chunk.errors:
            rows[name] = _create_row(name, None, None, "unreadable")
        else:
            rows[name] = _create_row(name, *values)
    return rows


def _create_row(file: str, class_name: str | None, score: float | None, verdict: str) -> Row:
    return dict(zip(COLUMNS, (file, class_name, score, verdict), strict=True))


def _format_summary(model: ExportedModel, verdict_counts: Counter[str]) -> str:
    metadata = model.metadata
    if model.missing_threshold_message:
        sentences = [model.missing_threshold_message]
    else:
        scored_count = verdict_counts["id"] + verdict_counts["ood"]
        sentences = [
            f"{verdict_counts['ood']} of {scored_count} are OOD: "
            f"{metadata.score} above {metadata.threshold:.4g}."
        ]
    if verdict_counts["unreadable"]:
        sentences.append(f"Unreadable: {verdict_counts['unreadable']}.")
    if verdict_counts["skipped"]:
        sentences.append(f"Skipped, as {NOT_AN_IMAGE}: {verdict_counts['skipped']}.")
    return " ".join(sentences)


def load_exported_model(model: str, store: Store) -> ExportedModel:
    """`model` is an exported model's directory, or a run id in `store`."""
    if not RUN_ID_PATTERN.fullmatch(model):
        return ExportedModel(Path(model.removesuffix(".yaml")).expanduser() / "data")
    if not store.exists:
        raise BadInput(f"no runs in {store}. {RUN_ID_HINT}")
    with tempfile.TemporaryDirectory() as directory:
        try:
            return ExportedModel(download_artifact(store, model, "model/data", Path(directory)))
        except Unfinished as error:
            raise BadInput(f"{error}. {RUN_ID_HINT}") from None
