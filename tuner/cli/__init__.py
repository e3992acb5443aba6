"""The `ood-tuner` command. Each subcommand calls `tuner.api` and prints the result.

Subcommands import what they need inside their functions, so that `--help` is fast.
"""

from tuner.cli.entrypoint import main

__all__ = ["main"]
