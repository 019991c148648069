"""A ladder's report: one HTML file, with links to those of its sweeps."""

import base64
import io
import math
from urllib.parse import quote

from matplotlib.figure import Figure

from latebloom.config.space_changes import space_of
from latebloom.ladder.settings import predict_settings
from latebloom.results.ladder import LadderState
from latebloom.results.ladder_summary import stages_table, target_lines
from latebloom.results.report import FILE
from latebloom.results.report.templates import load_template, write_page


def write_report(ladder: LadderState) -> str | None:
    """Returns what went wrong, if anything."""
    return write_page(ladder.folder, lambda: render(ladder))


def render(ladder: LadderState) -> str:
    headings, rows = stages_table(ladder)
    links = [f"../{quote(each.stage.sweep)}/{FILE}" if each.state else None for each in ladder.stages]
    return load_template("ladder.html").render(
        ladder=ladder,
        headings=headings,
        rows=zip(rows, links, strict=True),
        facts=target_lines(ladder),
        forecast=_image(_forecast_figure(ladder)),
        transfer=_image(_transfer_figure(ladder)),
    )


def _image(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _transfer_figure(ladder: LadderState) -> Figure | None:
    searched = [step for step in ladder.steps if step.winner]
    state = searched[-1].state if searched else None
    if state is None:
        return None
    largest = ladder.stages[-1].stage
    predicted = predict_settings(ladder.folder.parent, ladder.record, searched, largest, space_of(state.sweep))
    if predicted.law is None or predicted.prediction is None:
        return None
    return predicted.law.figure([predicted.prediction] if ladder.target else [])


def _forecast_figure(ladder: LadderState) -> Figure | None:
    compute = {
        each.stage.sweep: (each.stage.size or math.nan) * (each.stage.data or math.nan) for each in ladder.stages
    }
    steps = [step for step in ladder.steps if step.best_value is not None and step.stage.size]
    if not steps:
        return None
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    values = [step.best_value or 0.0 for step in steps]
    axes.plot([compute[step.stage.sweep] for step in steps], values, "o-", color="#0a62b5", label="each step's best")
    target = ladder.target
    if target and (forecast := target.stage.forecast):
        margins = [[forecast.value - forecast.low], [forecast.high - forecast.value]]
        where = compute[target.stage.sweep]
        axes.errorbar(
            where, forecast.value, margins, fmt="s", mfc="white", color="#556070", capsize=4, label="forecast"
        )
    if target and target.status == "finished" and target.best_value is not None:
        axes.plot(compute[target.stage.sweep], target.best_value, "*", color="#d9480f", ms=12, zorder=3, label="target")
    units = [unit for unit in (ladder.record.size_unit, ladder.record.data_unit) if unit != "constant"]
    axes.set_xscale("log")
    axes.set_xlabel(" x ".join(units), parse_math=False)
    axes.set_ylabel(ladder.metric, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
