"""A comparison: the methods of one study that share data, network and training recipe."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tuner.core.run import BASELINE, Run
from tuner.reports.analysis.groups import OUTLIER_MARK, UNGROUPED, OodGroup, create_groups
from tuner.reports.analysis.method import Method


class OodRow(NamedTuple):
    label: str
    set_names: list[str]
    is_average: bool = False


@dataclass(frozen=True, eq=False)
class Comparison:
    study_name: str
    methods: Sequence[Method]
    # The recipe keys in which it differs from the study's main comparison.
    differences: str = ""
    # The group of each OOD test set that has one.
    set_groups: Mapping[str, str] = field(default_factory=dict)

    @property
    def runs(self) -> list[Run]:
        return [run for method in self.methods for run in method.runs]

    @property
    def methods_with_mc_dropout(self) -> list[Method]:
        """Each method, followed by its MC-Dropout version if it has dropout to sample."""
        methods = []
        for method in self.methods:
            methods.append(method)
            if method.select_mc_dropout().get_sample("accuracy"):
                methods.append(method.select_mc_dropout())
        return methods

    @property
    def baseline(self) -> Method:
        """Cross-entropy with its winner's parameters; without those runs, its latest variation."""
        scored = [each for each in self.methods if each.objective == BASELINE and each.runs]
        if not scored:
            return Method(BASELINE, "")
        return scored[-1] if scored[0].variation else scored[0]

    @cached_property
    def set_marks(self) -> dict[str, str]:
        """The OOD test sets, each with every mark that any run gives it."""
        marks: dict[str, set[str]] = defaultdict(set)
        for run in self.runs:
            for name, run_marks in run.test_sets.items():
                marks[name].update(run_marks)
        return {name: "".join(sorted(found)) for name, found in marks.items()}

    @property
    def unseen_sets(self) -> list[str]:
        return [name for name, marks in self.set_marks.items() if not marks]

    @property
    def ood_groups(self) -> list[OodGroup]:
        return create_groups(self.set_marks, self.set_groups)

    @property
    def ood_rows(self) -> list[OodRow]:
        """One row for each OOD test set, then the averages."""
        rows = [OodRow(name + marks, [name]) for name, marks in self.set_marks.items()]
        if not rows:
            return [OodRow("none scored", [])]
        for group in self.ood_groups:
            if group.name != UNGROUPED and len(group.set_names) > 1:
                mark = OUTLIER_MARK if OUTLIER_MARK in group.marks else ""
                rows.append(OodRow(f"Average, {group.name}{mark}", group.set_names, True))
        if len(self.set_marks) > 1 and self.unseen_sets:
            rows.append(OodRow("Average, unseen", self.unseen_sets, is_average=True))
        return rows

    def find_method(self, pattern: Method) -> Method:
        """Return the method with the key of `pattern`, which may be from another study."""
        for method in self.methods:
            if (method.objective, method.variation) == (pattern.objective, pattern.variation):
                return replace(method, uses_mc_dropout=pattern.uses_mc_dropout)
        return replace(pattern, runs=())

    def get_tag(self, name: str) -> str:
        return next((run.tags[name] for run in self.runs if name in run.tags), "")

    def describe_setup(self) -> str:
        """Return the caption's sentence on what all its rows share."""
        if not self.runs:
            return f"{self.study_name}: no run has test results."
        parts = [
            f"ID data {self.get_tag('in_distribution')}",
            f"outlier data {self.get_tag('outliers')}",
            # These differ between rows if they were searched.
            " or ".join(dict.fromkeys(map(format_training, self.runs))),
            "batch size " + " or ".join(dict.fromkeys(run.tags["batch_size"] for run in self.runs)),
        ]
        if self.differences:
            parts.append(self.differences)
        description = ", ".join(parts)
        epochs = [run.best_epoch_number for run in self.runs if run.best_epoch_number]
        if len(set(epochs)) == 1:
            description += f"; the weights are from epoch {epochs[0]}"
        elif epochs:
            description += f"; the weights are from epochs {min(epochs)} to {max(epochs)}"
        return f"{self.study_name}: {description}."


def format_training(run: Run) -> str:
    unit = "warm epochs" if "warm_start" in run.tags else "epochs"
    return f"{run.tags['model']}, {run.tags['epochs']} {unit}"
