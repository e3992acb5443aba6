"""Reduces Ray's report of a worker's death to its cause."""

import re

import ray

from tuner.execution import ray_compat
from tuner.redaction import format_one_line

MAX_CAUSE_LENGTH = 600
# All that raylet knows of a process that ended without notifying it.
LOST_CONNECTION = "connection error code"
# Tune's heading, and the lines that identify the actor.
BOILERPLATE_PATTERN = re.compile(r"^(Failure # .*|The actor died unexpectedly.*|\t\w+: .*)$", re.M)
# An exception is the first unindented line after its traceback. The match skips its module's name.
EXCEPTION_PATTERN = re.compile(r"^(?:  |.*ray::).*\n(?:[a-z_]\w*\.)*(?=[A-Z])", re.M)


def describe_worker_loss(report: str) -> str:
    """`report` is the text of a Tune trial's error file."""
    address = re.search(r"\b(?:ip: |ip=)([\w.:]+)", report)
    process_id = re.search(r"\bpid: (\d+)", report)
    exceptions = list(EXCEPTION_PATTERN.finditer(report))
    if LOST_CONNECTION in report and address and process_id:
        cause = _describe_abrupt_exit(address[1], int(process_id[1]))
    elif "ray::" in report and exceptions:
        cause = report[exceptions[-1].end() :]
    else:
        cause = BOILERPLATE_PATTERN.sub("", report).rpartition("Worker exit detail:")[2]
    cause = format_one_line(cause, MAX_CAUSE_LENGTH)
    if address and address[1] != ray.util.get_node_ip_address():
        return f"on node {address[1]}: {cause}"
    return cause


def _describe_abrupt_exit(address: str, process_id: int) -> str:
    """A worker logs every fatal signal but SIGKILL, with its Python stack."""
    log_file = None
    if address == ray.util.get_node_ip_address():
        log_file = ray_compat.find_worker_error_log(process_id)
    if not log_file:
        return (
            "it crashed, or was killed, as by the kernel's OOM killer. "
            f"See that node's dmesg, and its Ray log worker-*-{process_id}.err."
        )
    log = log_file.read_text(errors="replace")
    fatal_signal = re.search(r"\*\*\* (SIG\w+) received", log)
    if fatal_signal:
        frame = re.search(r"most recent call first\):\s+File (.*)", log)
        location = f" in {frame[1]}" if frame else ""
        return f"it crashed with {fatal_signal[1]}{location}."
    cause = "it got SIGKILL, as from the kernel's OOM killer (see dmesg), or native code exited."
    # Ray's own markers start with a colon.
    output_lines = re.findall(r"^[^:\s].*", log, re.M)
    return f"{cause} Its last output: {output_lines[-1]}" if output_lines else cause
