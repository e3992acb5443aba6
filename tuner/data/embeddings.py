"""Embeddings of the class names: from files, or from Hugging Face models."""

import re
from pathlib import Path

import numpy as np

from tuner.config.catalog import EMBEDDING_SUFFIXES
from tuner.data.arrays import LabelEmbeddings
from tuner.data.dataset import compute_fingerprint
from tuner.errors import BadInput, prefix_errors
from tuner.hashing import compute_digest
from tuner.redaction import format_one_line


def load_embeddings(sources: list[str], classes: list[str]) -> LabelEmbeddings:
    arrays, identifiers = [], []
    for source in sources:
        with prefix_errors(source):
            if source.endswith(EMBEDDING_SUFFIXES):
                array = _read_embedding_file(Path(source), classes)
                identifiers.append(compute_fingerprint(array))
            else:
                array = _encode_class_names(source, classes)
                # The low-order bits of a model's output differ between machines.
                identifiers.append(Path(source).name)
            _check_embeddings(array, len(classes))
        arrays.append(array)
    return LabelEmbeddings(arrays, compute_digest(identifiers))


def _check_embeddings(array: np.ndarray, class_count: int) -> None:
    if array.ndim != 2 or len(array) != class_count:
        raise BadInput(f"has shape {array.shape}. Give a row for each of {class_count} classes.")
    if not np.isfinite(array).all() or not array.any(1).all():
        raise BadInput("has a row that is zero or not finite. Replace that row.")


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _read_embedding_file(path: Path, classes: list[str]) -> np.ndarray:
    try:
        if path.suffix == ".npy":
            return np.asarray(np.load(path), np.float32)
        required_words = {word for name in classes for word in (name, *_split_words(name))}
        vectors = _read_word_vectors(path, required_words)
        return np.stack([_compute_class_vector(name, vectors) for name in classes])
    except (OSError, ValueError, EOFError) as error:
        raise BadInput(
            f"cannot be read ({format_one_line(error)}). Give an .npy array of numbers, or text "
            "with a word and its numbers on each line."
        ) from None


def _read_word_vectors(path: Path, words: set[str]) -> dict[str, np.ndarray]:
    vectors = {}
    with path.open(encoding="utf-8-sig") as file:
        for line in file:
            fields = line.split(maxsplit=1)
            if len(fields) == 2 and fields[0] in words:
                vectors[fields[0]] = np.array(fields[1].split(), np.float32)
    return vectors


def _compute_class_vector(name: str, vectors: dict[str, np.ndarray]) -> np.ndarray:
    """A name without a vector of its own gets the mean of its words' vectors."""
    words = [name] if name in vectors else _split_words(name)
    if not words or not set(words) <= set(vectors):
        raise BadInput(f"has no line for the class '{name}'. Add one.")
    return np.asarray(np.mean([vectors[word] for word in words], axis=0))


def _encode_class_names(model_name: str, classes: list[str]) -> np.ndarray:
    """Return the last layer's mean over tokens, minus its mean over the classes."""
    try:
        import torch
        import transformers
    except ImportError:
        raise BadInput("a model needs an extra. Install it: pip install '.[embeddings]'.") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
        encoder = transformers.AutoModel.from_pretrained(
            model_name, trust_remote_code=False, use_safetensors=True
        )
        rows = []
        with torch.inference_mode():
            for name in classes:
                tokens = tokenizer(" ".join(_split_words(name)), return_tensors="pt")
                rows.append(encoder(**tokens).last_hidden_state.mean(1))
    except Exception as error:
        raise BadInput(
            f"could not be used ({format_one_line(error, 200)}). Name a text encoder on "
            "Hugging Face that has safetensors weights, or a file."
        ) from None
    embeddings = torch.cat(rows)
    return np.asarray((embeddings - embeddings.mean(0)).float().numpy())
