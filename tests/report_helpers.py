"""Synthetic studies whose true effects are known, and a disk that fills up."""

import errno
import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tuner.config.ranges import Range
from tuner.config.values import parse_value
from tuner.core.run import Run
from tuner.core.search_spec import SearchSpec
from tuner.core.state import TrialState
from tuner.errors import Unfinished
from tuner.tracking.reader import TrackedStudy

TITLES = {
    "cross_entropy": "Cross-entropy",
    "contreg": "ContReg",
    "contrank": "ContRank",
    "ce_l1": "CE+ℓ1",
    "outlier_exposure": "Outlier Exposure",
    "logitnorm": "LogitNorm",
}
STUDY_FILE = "{name: a, data: {in_distribution: inside, outliers: outside}, objectives: [contreg]}"
UNIT_RANGE = Range(low=0, high=1)


class SyntheticStudy(TrackedStudy):
    """A study with no artifacts but its study file."""

    def download_artifact(self, run, artifact, directory):
        if artifact == "study.yaml":
            path = directory / artifact
            path.write_text(self.experiment_tags.get("study_file", STUDY_FILE), encoding="utf-8")
            return path
        raise Unfinished(f"no artifact '{artifact}'")


def create_run(objective, number, values, accuracy=0.9, auroc=0.8, role="trial", tags=(), **fields):
    default_tags = {"seed": "0", "model": "mlp-32", "epochs": "8", "batch_size": "32"}
    defaults = {"state": TrialState.COMPLETED, "start_time": number, "epoch_count": 8}
    return Run(
        study="synthetic",
        name=f"{objective} {role} {number}",
        run_id=f"{objective}-{role}-{number}",
        role=role,
        objective=objective,
        number=number,
        values={name: parse_value(value) for name, value in values.items()},
        accuracy=float(accuracy),
        auroc=float(auroc),
        tags=default_tags | dict(tags),
        **defaults | fields,
    )


def add_test_results(run, accuracy, auroc=0.8, ood_counts=None, marks=(), **tags):
    ood_counts = ood_counts or {"unseen": 1000}
    run.tags |= {
        "title": TITLES[run.objective],
        "score": "entropy",
        "in_distribution": "inside",
        "outliers": "outside",
        "setup": "search",
        "test_data": "test",
        "test_ood": json.dumps(dict.fromkeys(ood_counts, "") | dict(marks)),
        **tags,
    }
    run.test_metrics = {"test_accuracy": accuracy, "test_count": 1000}
    for name, count in ood_counts.items():
        run.test_metrics[f"test_count/{name}"] = count
        run.test_metrics[f"test_auroc/{name}/entropy"] = auroc
        run.test_metrics[f"test_aupr/{name}/entropy"] = 0.5
    return run


def create_study(runs, spaces, searched_spaces=None):
    specs, parent_runs = {}, {}
    for objective, space in spaces.items():
        trial_count = sum(run.objective == objective and run.role == "trial" for run in runs)
        specs[objective] = SearchSpec(
            objective=objective,
            title=TITLES[objective],
            trial_count=trial_count,
            epoch_count=8,
            epoch_budget=8 * trial_count,
            space=space,
            score="entropy",
            min_accuracy=None,
            searched_space=(searched_spaces or {}).get(objective, space),
        )
        parent_runs[objective] = create_run(objective, 0, {}, role="search")
    store = SimpleNamespace(is_abandoned=lambda *arguments, **options: False)
    return SyntheticStudy(store, "synthetic", "1", specs, parent_runs, runs)


def extract_format1_archive(directory):
    """Extract `ood-runs/`, with the study `format1`, and the `configs/` of release 0.1.0."""
    with tarfile.open(Path(__file__).parent / "fixtures/format1/store.tar.xz") as archive:
        archive.extractall(directory, filter="data")


def typeset_tables(directory, sources, packages="booktabs"):
    """Assert that pdflatex sets the tables within a text width of 5.5 inches, and the page."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    preamble = (
        rf"\documentclass{{article}}\usepackage{{{packages}}}\setlength{{\textwidth}}{{5.5in}}"
    )
    document = rf"{preamble}\begin{{document}}{''.join(sources)}\end{{document}}"
    (directory / "all.tex").write_text(document, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    result = subprocess.run(command, cwd=directory, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout[-1500:]
    assert not re.findall("Overfull.*|Float too large.*", result.stdout)


def read_tree(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def limit_disk_space(monkeypatch, directory, byte_count):
    """Make `Path.write_bytes` under `directory` fail, partway, once `byte_count` is used up."""
    write_bytes = Path.write_bytes

    def write_until_full(path, content):
        nonlocal byte_count
        if path.is_relative_to(directory):
            if len(content) > byte_count:
                write_bytes(path, content[:byte_count])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            byte_count -= len(content)
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
