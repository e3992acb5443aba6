"""What a job tells `submit`. Its log is the only channel, so an event is a line of JSON in it."""

import json
import os
from typing import Literal

# Set in a job's environment by `submit`.
EVENTS_VARIABLE = "OOD_TUNER_JOB_EVENTS"
# The record separator of JSON text sequences (RFC 7464). No name in a study can contain it.
EVENT_PREFIX = "\x1e"

type EventType = Literal["started", "error"]


def is_job() -> bool:
    return EVENTS_VARIABLE in os.environ


def emit_event(event_type: EventType, message: str = "") -> None:
    """Does nothing outside a job. "started" means that the job has passed all its checks."""
    if is_job():
        print(EVENT_PREFIX + json.dumps({"type": event_type, "message": message}), flush=True)


def parse_log(log: str) -> tuple[str, dict[EventType, str]]:
    """Return the text without its events, and the last message of each event type."""
    text, *records = log.split(EVENT_PREFIX)
    events = {}
    for record in records:
        line, newline, following_text = record.partition("\n")
        if newline:  # Otherwise the job is still writing this event.
            event = json.loads(line)
            events[event["type"]] = event["message"]
        text += following_text
    return text, events
