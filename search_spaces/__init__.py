"""The shipped studies."""

from pathlib import Path


def list_shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
