"""A ladder's report: one HTML file, with links to those of its sweeps."""

import base64
import io
import math
from urllib.parse import quote

from markupsafe import Markup
from matplotlib.figure import Figure

from latebloom.config.space_changes import space_of
from latebloom.ladder.settings import predict_settings
from latebloom.results.formatting import format_value
from latebloom.results.ladder import LadderState, StageResult
from latebloom.results.ladder_summary import stages_table, target_lines
from latebloom.results.report import FILE
from latebloom.results.report.axis import Axis
from latebloom.results.report.drawing import Chart, DotStyle, LineStyle
from latebloom.results.report.live import Live
from latebloom.results.report.marks import BLUE, GREY, WINNER, metric_axis
from latebloom.results.report.templates import load_template, write_page


def write_report(ladder: LadderState) -> str | None:
    """Returns what went wrong, if anything."""
    return write_page(ladder.folder, lambda: render(ladder))


def render(ladder: LadderState) -> str:
    """While the ladder runs it leaves out the transfer law, which takes seconds to fit and draw."""
    headings, rows = stages_table(ladder)
    current = next((each for each in ladder.stages if each.status != "finished"), None) if ladder.is_running else None
    links = [
        f"../{quote(each.stage.sweep)}/{FILE}" if each.state or each is current else None for each in ladder.stages
    ]
    return load_template("ladder.html").render(
        title=ladder.name,
        live=Live() if ladder.is_running else None,
        ladder=ladder,
        current=current,
        current_link=current and f"../{quote(current.stage.sweep)}/{FILE}",
        colours={"step": BLUE, "forecast": GREY, "target": WINNER},
        headings=headings,
        rows=zip(rows, links, strict=True),
        facts=target_lines(ladder),
        forecast=_forecast_chart(ladder),
        transfer=None if ladder.is_running else _image(_transfer_figure(ladder)),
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


def _forecast_chart(ladder: LadderState) -> Markup | None:
    def compute(each: StageResult) -> float:
        return (each.stage.size or math.nan) * (each.stage.data or math.nan)

    points = {ladder.title(step): (compute(step), step.best_value) for step in ladder.steps if step.stage.size}
    steps = {title: (x, y) for title, (x, y) in points.items() if y is not None}
    if not steps:
        return None
    target = ladder.target
    forecast = target.stage.forecast if target else None
    outcome = target.best_value if target and target.status == "finished" else None
    values = [y for _, y in steps.values()]
    values += [forecast.low, forecast.high] if forecast else []
    values += [] if outcome is None else [outcome]
    units = " x ".join(unit for unit in (ladder.record.size_unit, ladder.record.data_unit) if unit != "constant")
    x = Axis.around(units, map(compute, ladder.stages), log=True)
    chart = Chart("forecast", x, metric_axis(ladder.states[0], ladder.metric, f"best {ladder.metric}", values))
    chart.line(steps.values(), LineStyle("curve", BLUE, width=1.6))
    for title, (across, up) in steps.items():
        chart.dot(across, up, DotStyle("step", BLUE, 4), f"{title}: {format_value(up)}")
    if target and forecast:
        ends = [(compute(target), forecast.low), (compute(target), forecast.high)]
        chart.line(ends, LineStyle("interval", GREY, width=2))
        style = DotStyle("forecast", GREY, 6, hollow=True)
        chart.dot(compute(target), forecast.value, style, f"forecast: {format_value(forecast.value)}")
    if target and outcome is not None:
        chart.dot(compute(target), outcome, DotStyle("target", WINNER, 4), f"target: {format_value(outcome)}")
    return chart.svg()
