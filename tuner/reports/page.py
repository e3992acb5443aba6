"""The report's self-contained HTML page."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from tuner.config.values import format_values
from tuner.core.run import Run
from tuner.reports.analysis import published
from tuner.reports.figures.canvas import RenderedFigure
from tuner.reports.tables.table import Table
from tuner.tracking import ui
from tuner.tracking.reader import TrackedStudy


@dataclass(frozen=True)
class StudySection:
    study: TrackedStudy
    notes: list[str]
    # By the page's section.
    figures: dict[str, list[RenderedFigure]]


def render_page(
    sections: Sequence[StudySection],
    tables: dict[str, list[Table]],
    overlays: Sequence[RenderedFigure],
) -> str:
    """`tables` are by the page's section."""
    experiment_ids = {section.study.name: section.study.experiment_id for section in sections}
    server_url = ui.get_server_url(sections[0].study.store)
    # Filled while the tables are rendered; the template lists the groups last.
    run_groups: dict[tuple[Run, ...], int] = {}

    def get_run_url(run: Run) -> str:
        page = f"experiments/{experiment_ids[run.study]}/runs/{run.run_id}"
        return ui.get_page_url(server_url, page)

    def get_group_anchor(runs: Sequence[Run]) -> str:
        index = run_groups.setdefault(tuple(runs), len(run_groups))
        return f"runs-{index}"

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tuner.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "run_url": get_run_url,
        "group_anchor": get_group_anchor,
        "format_values": format_values,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    return environment.get_template("page.html").render(
        sections=sections,
        tables=tables,
        run_groups=run_groups,
        server_url=server_url,
        published_note=published.DIFFERENCES_NOTE,
        overlays=overlays,
    )
