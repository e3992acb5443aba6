"""The `report` command: tables, figures and a page, written to a directory and logged to MLflow."""

from collections.abc import Sequence
from pathlib import Path

from tuner.core.watcher import Watcher
from tuner.reports import figures, tables
from tuner.reports.analysis.notes import create_notes
from tuner.reports.analysis.results import StudyResults
from tuner.reports.artifacts import log_report
from tuner.reports.figures.canvas import RenderedFigure
from tuner.reports.output import write_report_files
from tuner.reports.page import StudySection, render_page
from tuner.reports.tables.latex import to_latex
from tuner.storage.layout import slugify
from tuner.tracking.reader import TrackedStudy

PAGE_NAME = "index.html"


def write_report(
    studies: Sequence[TrackedStudy], output_directory: Path, watcher: Watcher | None = None
) -> Path:
    """Return the page's path. `watcher` is told of every edited file that is backed up."""
    files = _render_files([StudyResults(study) for study in studies])
    write_report_files(output_directory, files, (watcher or Watcher()).on_message)
    for study in studies:
        log_report(study, output_directory, list(files))
    return output_directory / PAGE_NAME


def _render_files(studies: Sequence[StudyResults]) -> dict[str, bytes]:
    """Return the content of each file, by its path relative to the output directory."""
    table_groups = tables.create_tables(studies)
    files = {}
    for group in table_groups.values():
        for table in group:
            files[f"tables/{table.name}.md"] = table.to_markdown().encode()
            files[f"tables/{table.name}.csv"] = table.to_csv().encode()
            files[f"tables/{table.name}.tex"] = to_latex(table).encode()
    sections = []
    for results in studies:
        rendered_figures = figures.render_figures(results)
        prefix = f"{slugify(results.name)}_" if len(studies) > 1 else ""
        for section_figures in rendered_figures.values():
            files |= _list_figure_files(section_figures, prefix)
        # After the figures, since the notes name the artifacts that they could not load.
        notes = create_notes(results) + figures.create_font_notes(results)
        sections.append(StudySection(results.study, notes, rendered_figures))
    overlays = figures.render_overlays(studies)
    files |= _list_figure_files(overlays, prefix="")
    return {PAGE_NAME: render_page(sections, table_groups, overlays).encode(), **files}


def _list_figure_files(rendered_figures: Sequence[RenderedFigure], prefix: str) -> dict[str, bytes]:
    files = {}
    for figure in rendered_figures:
        files[f"figures/{prefix}{figure.name}.png"] = figure.png
        files[f"figures/{prefix}{figure.name}.pdf"] = figure.pdf
    return files
