"""The process around a command: signals, garbage collection, error messages and exit codes."""

import atexit
import contextlib
import errno
import gc
import os
import signal
import sys

from tuner.cli.app import app
from tuner.errors import BadInput, Unfinished, translate_output_errors
from tuner.jobs.events import emit_event
from tuner.redaction import redact_secrets

UNFINISHED_EXIT_CODE = 1
BAD_INPUT_EXIT_CODE = 2
# With the default threshold, collections take a third of the time of imports and of reading runs.
GC_THRESHOLD = 100_000


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(GC_THRESHOLD)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Registered first, so it runs after the exit handlers of Ray and MLflow.
    atexit.register(_discard_further_output)
    try:
        _run_command()
    except BadInput as error:
        _exit_with_error(str(error), BAD_INPUT_EXIT_CODE)
    except Unfinished as error:
        _exit_with_error(str(error), UNFINISHED_EXIT_CODE)
    except BrokenPipeError:
        sys.exit(UNFINISHED_EXIT_CODE)
    except OSError as error:
        _exit_with_error(format_os_error(error), UNFINISHED_EXIT_CODE)
    finally:
        gc.freeze()  # Otherwise the interpreter spends a second collecting torch and MLflow.


def format_os_error(error: OSError) -> str:
    reason = error.strerror or str(error)
    path = error.filename2 or error.filename
    if path:
        return f"{path}: {reason}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        # An error from `write` has no filename.
        return (
            f"{reason}. Free some space on the disk of the output, the store, the data cache or "
            "the temporary directory (TMPDIR)."
        )
    return reason


def _run_command() -> None:
    try:
        app()
    except SystemExit:
        with translate_output_errors("standard output"):
            sys.stdout.flush()
        raise


def _exit_with_error(message: str, exit_code: int) -> None:
    message = redact_secrets(message)
    print(f"Error: {message}", file=sys.stderr)
    emit_event("error", message)
    sys.exit(exit_code)


def _discard_further_output() -> None:
    """`gc.freeze` leaves objects alive on purpose, and Triton's bindings report them as leaks."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError):  # `main` has reported it.
            stream.flush()
        os.dup2(null_descriptor, stream.fileno())
