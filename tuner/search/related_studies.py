"""The winners' values of a store's other searches, which a new search tries early.

Each search keeps them in a small file beside its `record.db`, since a reader of that database
would pause a search that is running.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tuner.atomic_io import write_atomically
from tuner.core.progress import Progress

WINNERS_FILE = "winners.json"

# By objective, the most closely related study's first.
type RelatedValues = dict[str, list[dict[str, Any]]]


def save_winners(work_directory: Path, progress: Progress, data_fingerprint: str) -> None:
    winners = {objective: winner.values for objective, winner in progress.winners.items()}
    content = json.dumps({"data": data_fingerprint, "winners": winners})
    write_atomically(work_directory / WINNERS_FILE, content.encode())


def load_related_values(work_directory: Path, data_fingerprint: str) -> RelatedValues:
    """Studies on the same data come first, and then the more recent ones."""
    studies_directory = work_directory.parents[1]
    paths = set(studies_directory.glob(f"*/{work_directory.name}/{WINNERS_FILE}"))
    paths.discard(work_directory / WINNERS_FILE)
    newest_first = sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)
    studies = [json.loads(path.read_bytes()) for path in newest_first]
    related_values = defaultdict(list)
    for study in sorted(studies, key=lambda study: study["data"] != data_fingerprint):
        for objective, values in study["winners"].items():
            related_values[objective].append(values)
    return dict(related_values)
