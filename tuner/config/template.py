"""The commented study file that `init` writes."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from tuner.atomic_io import write_atomically
from tuner.config.loader import parse_study
from tuner.errors import BadInput, translate_output_errors

TEMPLATE = """\
# Next: 'ood-tuner check' on this file shows the data splits and the cost of a search.
name: {name}

# Each data set is a directory or an .npz file, relative to this file, or a name from
# 'ood-tuner list'.
data:
  # The images to classify: one directory per class, under train/ and test/ if there is a test set.
  in_distribution: {in_distribution}
  # Unlabelled OOD images to train on. A part is held out for validation.
  outliers: {outliers}
  # The OOD test sets. A set other than the outliers measures detection of unseen classes.
  test_ood: [{test_ood}]
  # Large or mixed-size images are resized to 32×32 by default. Time grows with the square of this.
  # image_size: 64

# A small model to begin with. The paper trains wrn-28-10 for 300 epochs, which needs GPUs.
model: {{name: wrn-16-2, dropout: 0.1}}
training:
  epochs: 30
  batch_size: 128
  lr: 0.1
  # Set this to false if a horizontal flip changes the class, as with text or digits.
  mirror: {mirror}

search:
  trials: 16  # Per objective. Most are stopped early.

# A number is fixed, a range or a list is searched, and an omitted parameter has its default range.
objectives:
  cross_entropy: {{}}  # The baseline. A winner needs 95% of its accuracy.
  contreg:
    lambda: {{low: -2, high: 0}}
    weight_decay: {{low: 3e-4, high: 5e-4, log: true}}
  contrank: {{}}
"""
DEFAULT_SOURCES = [
    '{source: "builtin:digits", classes: [0, 1, 2, 3, 4]}',
    '{source: "builtin:digits", classes: [5, 6, 7]}',
    '{source: "builtin:digits", classes: [8, 9]}',
]


def write_template(path: Path, sources: Sequence[str]) -> None:
    """`sources` are the ID set, the outliers and further test sets. The default is the digits."""
    if len(sources) == 1:
        raise BadInput("give the outliers too: ood-tuner init IN_DISTRIBUTION OUTLIERS.")
    if path.exists(follow_symlinks=False):
        raise BadInput(f"{path} exists, and would be lost. Name another file with -o.")
    text = _render_template(path, sources)
    parse_study(text, path)
    with translate_output_errors(path):
        write_atomically(path, text.encode())


def _render_template(path: Path, sources: Sequence[str]) -> str:
    if sources:
        name = Path(sources[0]).resolve().name.removesuffix(".npz")
        entries = [_quote_text(_rebase_source(source, path.parent)) for source in sources]
    else:
        name = path.stem
        entries = DEFAULT_SOURCES
    in_distribution, *ood_entries = entries
    return TEMPLATE.format(
        name=_quote_text(name),
        in_distribution=in_distribution,
        outliers=ood_entries[0],
        test_ood=", ".join(dict.fromkeys(ood_entries)),
        mirror="true" if sources else "false",
    )


def _rebase_source(source: str, study_directory: Path) -> str:
    """Make a path that is relative to the working directory relative to `study_directory`."""
    path = Path(source).expanduser()
    if not path.exists():
        return source
    if path.is_absolute():
        return str(path)
    relative_path = os.path.relpath(path.resolve(), study_directory.resolve())
    # Without a separator, it could also be the name of a built-in data set.
    return relative_path if os.sep in relative_path else f"./{relative_path}"


def _quote_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
