"""Callbacks through which a running command reports to its caller."""

from tuner.core.progress import Progress
from tuner.core.run import Run


class Watcher:
    """Every callback does nothing until a subclass overrides it."""

    def on_message(self, message: str) -> None:
        pass

    def on_trial_end(self, run: Run) -> None:
        pass

    def on_progress(self, progress: Progress) -> None:
        """Called about once a second."""

    def on_finish(self, progress: Progress) -> None:
        """Called at the end of a search, a sweep, and each batch of final runs."""
