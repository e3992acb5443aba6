"""Ray's Jobs API, with jobs identified by their study's name."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from tuner.errors import BadInput, Unfinished, format_choices
from tuner.execution.ray_compat import override_environment
from tuner.jobs.events import EVENTS_VARIABLE, EventType, parse_log
from tuner.redaction import format_one_line
from tuner.storage.layout import slugify
from tuner.storage.provenance import GIT_TAGS_VARIABLE, read_git_tags

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
ENTRYPOINT = "exec ood-tuner job"
STUDY_METADATA_KEY = "ood_tuner_study"
START_TIMEOUT_SECONDS = 120
# Ray's default of 3 would kill a job before it has marked its trials as interrupted.
STOP_TIMEOUT_SECONDS = 15
STATE_POLL_SECONDS = 1.0
LOG_POLL_SECONDS = 2.0


@dataclass(frozen=True)
class Job:
    """`state` is pending, running, succeeded, failed or stopped."""

    id: str
    study: str
    state: str
    exit_status: int | None

    @property
    def ended(self) -> bool:
        return bool(JobStatus(self.state.upper()).is_terminal())


class JobClient:
    """A `name` is a job's id or its study's name. None matches every job."""

    def __init__(self, address: str | None) -> None:
        address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or DEFAULT_ADDRESS
        self._address = address if "://" in address else f"http://{address}"
        if not self._address.startswith(("http://", "https://")):
            raise BadInput(f"--address {address}: give Ray's dashboard, as in {DEFAULT_ADDRESS}.")
        # Ray's environment variables take precedence over the constructor's argument.
        environment = {"RAY_API_SERVER_ADDRESS": self._address}
        with self._translate_errors(), override_environment(environment):
            self._client = JobSubmissionClient(self._address)
        logging.getLogger("ray.dashboard").setLevel(logging.ERROR)
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)

    def submit_job(
        self,
        study: str,
        command_name: str,
        bundle_directory: Path,
        on_message: Callable[[str], None],
    ) -> Job:
        """Return once the job has passed its checks, and raise its error if it fails them."""
        environment = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_TIMEOUT_SECONDS), EVENTS_VARIABLE: "1"}
        environment[GIT_TAGS_VARIABLE] = json.dumps(read_git_tags())
        with self._translate_errors(), tempfile.TemporaryDirectory() as archive_directory:
            # From a directory, Ray would exclude some names, such as `venv`.
            archive = shutil.make_archive(f"{archive_directory}/job", "zip", bundle_directory)
            job_id = self._client.submit_job(
                entrypoint=ENTRYPOINT,
                submission_id=f"{slugify(study)}-{command_name}-{uuid.uuid4().hex[:6]}",
                metadata={STUDY_METADATA_KEY: study},
                runtime_env={"working_dir": archive, "env_vars": environment},
            )
        for line in self._wait_until_started(job_id).splitlines():
            on_message(line)
        return self.find_job(job_id)

    def list_jobs(self, name: str | None) -> list[Job]:
        """Oldest first. Raises `BadInput` if there is none."""
        with self._translate_errors():
            all_details = self._client.list_jobs()
        all_details.sort(key=lambda details: details.start_time or 0)
        jobs = [
            _parse_job(each) for each in all_details if STUDY_METADATA_KEY in (each.metadata or {})
        ]
        if not jobs:
            raise BadInput(f"{self._address} has no jobs. Start one with 'ood-tuner submit'.")
        matching_jobs = [job for job in jobs if name in (None, job.id, job.study)]
        if not matching_jobs:
            choices = format_choices(str(name), dict.fromkeys(job.study for job in jobs))
            raise BadInput(f"{self._address} has no job or study '{name}'. {choices}")
        return matching_jobs

    def find_job(self, name: str | None) -> Job:
        """The latest that is running, or else the latest."""
        jobs = self.list_jobs(name)
        running_jobs = [job for job in jobs if not job.ended]
        return (running_jobs or jobs)[-1]

    def iterate_logs(self, name: str | None, follow: bool) -> Iterator[str]:
        job, offset = self.find_job(name), 0
        while True:
            text, _ = self._read_log(job.id)
            yield text[offset:]
            if job.ended or not follow:
                return
            time.sleep(LOG_POLL_SECONDS)
            job, offset = self.find_job(job.id), len(text)

    def stop_jobs(self, name: str | None) -> list[Job]:
        """Return the jobs that were running, once they have ended."""
        jobs = [job for job in self.list_jobs(name) if not job.ended]
        studies = sorted({job.study for job in jobs})
        if len(studies) > 1:
            raise BadInput(f"several studies are running. Name one: {', '.join(studies)}.")
        with self._translate_errors():
            for job in jobs:
                self._client.stop_job(job.id)
        timeout = 3 * STOP_TIMEOUT_SECONDS
        deadline = time.monotonic() + timeout
        while not all(job.ended for job in jobs):
            if time.monotonic() > deadline:
                raise Unfinished(
                    f"the job has not stopped after {timeout} s. See 'ood-tuner logs'."
                )
            time.sleep(STATE_POLL_SECONDS)
            jobs = [self.find_job(job.id) for job in jobs]
        return jobs

    def _wait_until_started(self, job_id: str) -> str:
        """Return the job's output so far."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while True:
            time.sleep(STATE_POLL_SECONDS)
            job = self.find_job(job_id)
            text, events = self._read_log(job_id)
            if job.state == "failed":
                # A job with no error event crashed, or never ran.
                last_line = text.rstrip().rpartition("\n")[2]
                reason = (
                    events.get("error") or last_line or self._client.get_job_info(job_id).message
                )
                error_class = BadInput if job.exit_status == 2 else Unfinished
                raise error_class(f"on the head: {reason}")
            if "started" in events or job.ended or time.monotonic() >= deadline:
                return text

    def _read_log(self, job_id: str) -> tuple[str, dict[EventType, str]]:
        """Return the command's output, without Ray's preamble, and its events."""
        with self._translate_errors():
            log = str(self._client.get_job_logs(job_id))
        return parse_log(log.partition(f"{ENTRYPOINT}\n")[2])

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise BadInput(
                f"this machine has no Ray token that {self._address} accepts. Copy the head's "
                "~/.ray/auth_token here, or set RAY_AUTH_TOKEN. For a cluster without "
                "authentication, set RAY_AUTH_MODE=disabled."
            ) from None
        except (OSError, RuntimeError, KeyError) as error:
            raise Unfinished(
                f"Ray's dashboard at {self._address} did not answer ({format_one_line(error)}). "
                "Check --address, and that the port is forwarded."
            ) from None


def _parse_job(details: Any) -> Job:
    study = details.metadata[STUDY_METADATA_KEY]
    return Job(details.submission_id, study, details.status.value.lower(), details.driver_exit_code)
