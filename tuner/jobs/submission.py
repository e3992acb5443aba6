"""Searches, sweeps and final training as the command that a job runs, and the files it needs."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.config.loader import find_configs, load_recipe
from tuner.config.study import Study
from tuner.jobs.bundle import Bundle
from tuner.jobs.client import Job, JobClient
from tuner.jobs.entrypoint import COMMAND_FILE


@dataclass(frozen=True)
class Submitter:
    """`store` is a directory on the head."""

    address: str | None
    store: str | None
    on_message: Callable[[str], None]

    def submit_search(self, study: Study) -> Job:
        with self._create_bundle() as bundle:
            study_file = bundle.add_setup(study, "study.yaml")
            return self._submit(study.name, ["search", study_file], bundle)

    def submit_training(self, configs: Sequence[Path], seeds: int, overrides: Sequence[str]) -> Job:
        with self._create_bundle() as bundle:
            config_files = []
            for path in find_configs(configs):
                recipe = load_recipe(path, overrides, submitted=True)
                config_files.append(bundle.add_setup(recipe, path.name))
            command = ["train", f"--seeds={seeds}", *config_files]
            return self._submit(recipe.name, command, bundle, overrides)

    def submit_sweep(
        self,
        name: str,
        objective: str,
        parameter: str,
        points: int,
        seeds: int,
        values: Sequence[float | str],
    ) -> Job:
        options = [f"--points={points}", f"--seeds={seeds}"]
        options += [f"--value={value}" for value in values]
        command = ["sweep", *options, "--", name, objective, parameter]
        with self._create_bundle() as bundle:
            return self._submit(name, command, bundle)

    @contextlib.contextmanager
    def _create_bundle(self) -> Iterator[Bundle]:
        with tempfile.TemporaryDirectory() as directory:
            yield Bundle(Path(directory), self.on_message)

    def _submit(
        self, study: str, command: list[str], bundle: Bundle, overrides: Sequence[str] = ()
    ) -> Job:
        # The command goes in a file, because Ray passes a job's entrypoint to a shell.
        overridden_keys = [override.partition("=")[0].strip() for override in overrides]
        request = {"command": command, "store": self.store, "overridden_keys": overridden_keys}
        (bundle.directory / COMMAND_FILE).write_text(json.dumps(request))
        client = JobClient(self.address)
        return client.submit_job(study, command[0], bundle.directory, self.on_message)
