"""Terminal output: a live table on a TTY, and plain lines in a log."""

from tuner.terminal.display import Display

__all__ = ["Display"]
