"""The `Watcher` that prints a running command's progress."""

import time
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.text import Text

from tuner.core.progress import Progress
from tuner.core.run import Run
from tuner.core.state import TrialState
from tuner.core.watcher import Watcher
from tuner.terminal.console import create_console
from tuner.terminal.formatting import format_run_result
from tuner.terminal.progress import format_summary, list_activities, render_progress

LOG_INTERVAL_SECONDS = 60


class Display(Watcher):
    """`finished` collects the progress that `on_finish` receives."""

    def __init__(self) -> None:
        self._console = create_console()
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._last_log_time = time.monotonic()
        self.finished: list[Progress] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._stop_live_table()
        if exception_type is KeyboardInterrupt:
            self.on_message("Interrupted. Run the same command again to resume.")

    def on_message(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def on_trial_end(self, run: Run) -> None:
        is_in_live_table = run.state in (TrialState.COMPLETED, TrialState.PRUNED)
        if self._console.is_terminal and is_in_live_table:
            return
        self.on_message(format_run_result(run))

    def on_progress(self, progress: Progress) -> None:
        if self._console.is_terminal:
            activities = [Text(activity, "dim") for activity in list_activities(progress)]
            self._live.start()
            self._live.update(Group(render_progress(progress), *activities), refresh=True)
        elif time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            self.on_message("; ".join([format_summary(progress), *list_activities(progress)]))

    def on_finish(self, progress: Progress) -> None:
        self._stop_live_table()
        self.finished.append(progress)

    def _stop_live_table(self) -> None:
        if self._live.is_started:
            self._live.stop()
