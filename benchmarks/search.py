"""End-to-end searches, from the command to the winner's test scores: two baselines and ood-tuner.

The stock stack probes cloud metadata addresses, so run this in a loopback-only namespace.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import yaml

from tuner import api

OBJECTIVES = ("contrank", "contreg", "outlier_exposure")
STACKS = ("stock", "tuned-stock", "ood-tuner")


def run_search(stack: str, study: Path, objective: str) -> dict[str, float]:
    """A search that ends with no winner has NaN for its scores, and so has any mean over it."""
    directory = study.parent
    tuner_command = [
        Path(sys.executable).with_name("ood-tuner"),
        "search",
        study,
        "--store",
        directory,
    ]
    stock_command = [sys.executable, "-m", "benchmarks.stock_search", study, directory]
    command = {
        "stock": stock_command,
        "tuned-stock": [*stock_command, "--expert"],
        "ood-tuner": tuner_command,
    }[stack]
    environment = os.environ | {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    start_time = time.perf_counter()
    process = subprocess.run(
        list(map(str, command)), cwd=directory, env=environment, capture_output=True
    )
    seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(f"{stack} failed:\n{process.stderr.decode()[-3000:]}")
    if stack.endswith("stock"):
        return {"seconds": seconds, **json.loads((directory / "winner.json").read_text())}
    (progress,) = api.status("benchmark", store=directory)
    cost = {
        "seconds": seconds,
        "epochs": sum(run.epoch_count for run in progress.runs),
        "training_seconds": sum(run.seconds for run in progress.runs),
    }
    if objective not in progress.winners:
        return cost | {"accuracy": math.nan, "auroc": math.nan}
    test = progress.winners[objective].test_metrics
    return cost | {
        "accuracy": test["test_accuracy"],
        "auroc": fmean(
            value
            for name, value in test.items()
            if name.startswith("test_auroc") and name.endswith("/entropy")
        ),
    }


def format_result(label: str, metrics: dict[str, float]) -> str:
    return (
        f"{label:30} {metrics['seconds']:5.0f} s, {metrics['epochs']:4.0f} epochs "
        f"in {metrics['training_seconds']:.0f} worker-seconds, "
        f"test AUROC {100 * metrics['auroc']:.2f}, accuracy {100 * metrics['accuracy']:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("in_distribution", help="a data set's name or path")
    parser.add_argument("outliers")
    parser.add_argument("--limit", type=int, help="the maximum number of images of each set")
    parser.add_argument("--objectives", nargs="+", choices=OBJECTIVES, default=OBJECTIVES[:1])
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--trials", type=int, default=25)
    parser.add_argument("--epochs", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--image-size", type=int)
    options = parser.parse_args()
    data = {"image_size": options.image_size}
    for key in "in_distribution", "outliers":
        source = getattr(options, key)
        if Path(source).exists():
            source = str(Path(source).resolve())
        data[key] = {"source": source, "limit": options.limit}

    results = defaultdict(list)
    for seed in options.seeds:
        for objective in options.objectives:
            study = {
                "name": "benchmark",
                "data": data,
                "model": {"name": "wrn-10-1", "dropout": 0},
                "training": {"epochs": options.epochs, "batch_size": options.batch_size, "lr": 0.1},
                "search": {"trials": options.trials, "seed": seed},
                "objectives": [objective],
            }
            for stack in options.stacks:
                with tempfile.TemporaryDirectory() as directory:
                    path = Path(directory, "study.yaml")
                    path.write_text(yaml.safe_dump(study))
                    metrics = run_search(stack, path, objective)
                print(format_result(f"{objective} {stack}, seed {seed}", metrics), flush=True)
                results[objective, stack].append(metrics)

    print("\nMeans:")
    means = {
        key: {name: fmean(run[name] for run in runs) for name in runs[0]}
        for key, runs in results.items()
    }
    for (objective, stack), metrics in means.items():
        ratios = [
            f"; {means[objective, other]['seconds'] / metrics['seconds']:.2f}× {other}"
            for other in STACKS[:2]
            if other != stack and (objective, other) in means
        ]
        print(format_result(f"{objective} {stack}", metrics) + "".join(ratios))


if __name__ == "__main__":
    main()
