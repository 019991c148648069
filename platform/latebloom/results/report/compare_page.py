"""The page that `latebloom compare` writes."""

from markupsafe import Markup

from latebloom.results.comparison import Comparison, Matchup, chosen_repeats
from latebloom.results.comparison_tables import amount_of, differences_table, matchups_table, verdict_lines
from latebloom.results.equal_compute import spent
from latebloom.results.formatting import format_value
from latebloom.results.report.axis import Axis
from latebloom.results.report.curves import find_new_bests, staircase, time_unit
from latebloom.results.report.drawing import INK, Chart, DotStyle, LineStyle
from latebloom.results.report.marks import FAINT, LEADER_COLOURS, MOST_DOTS, metric_axis, thinned, without_outliers
from latebloom.results.report.templates import load_template

_COLOURS = LEADER_COLOURS[1:3]  # not the winner's
_MOST_DIFFERENCES = 200


def render(comparison: Comparison) -> str:
    first, second = comparison.sides
    deciding = comparison.at_equal[comparison.unit]
    repeated = deciding if deciding.gap else comparison.at_end
    return load_template("compare.html").render(
        title=f"{first.label} against {second.label}",
        live=None,
        comparison=comparison,
        state=first.state,
        lines=verdict_lines(comparison),
        sides=list(zip(comparison.sides, _COLOURS, strict=True)),
        equal_compute=amount_of(comparison, comparison.unit),
        matchups=matchups_table(comparison),
        differences=differences_table(comparison, _MOST_DIFFERENCES),
        race=_race(comparison),
        repeats=_repeats(comparison, repeated),
        repeats_when="at equal compute" if repeated is deciding else "at the end",
        is_paired=repeated.gap is not None and repeated.gap.paired,
    )


def _race(comparison: Comparison) -> Markup:
    """Each search's best value so far, and a line where the shorter one ends."""
    states = [side.state for side in comparison.sides]
    ends = [spent(state, comparison.unit) for state in states]
    name, size = time_unit(max(ends)) if comparison.unit == "seconds" else ("epochs", 1)
    new_bests = [thinned(find_new_bests(state), MOST_DOTS) for state in states]
    values = [each.value for found in new_bests for each in found]
    in_view = [*without_outliers(values), *(found[-1].value for found in new_bests if found)]
    metric = states[0].metric
    y = metric_axis(states[0], metric, f"best {metric} so far", in_view)
    chart = Chart("race", Axis.around(f"{name} of training, on all workers", (0, max(ends) / size)), y)
    cut = min(ends) / size
    chart.line([(cut, y.low), (cut, y.high)], LineStyle("cut", INK, dashed=True), "equal compute")
    for side, found, end, colour in zip(comparison.sides, new_bests, ends, _COLOURS, strict=True):
        if places := [getattr(each, comparison.unit) / size for each in found]:
            chart.line(staircase(found, places, end / size), LineStyle("curve", colour, width=2.4), side.label)
    return chart.svg()


def _repeats(comparison: Comparison, matchup: Matchup) -> Markup | None:
    """The values behind the verdict, with a line between those of one seed or fold."""
    first, second = matchup.contenders
    repeats = chosen_repeats(first, second) if first and second else None
    if repeats is None or matchup.gap is None or first is None or second is None:
        return None
    shared = [key for key in repeats[0].values if key in repeats[1].values] if matchup.gap.paired else []
    shown = [{key: each.values[key] for key in shared or each.values} for each in repeats]
    state = comparison.sides[0].state
    y = metric_axis(state, state.metric, state.metric, (value for each in shown for value in each.values()))
    names = [f"{side.label} {best.trial}" for side, best in zip(comparison.sides, (first, second), strict=True)]
    chart = Chart("repeats", Axis.of_names("", names), y)
    for key in shared:
        chart.line([(0, shown[0][key]), (1, shown[1][key])], LineStyle("paired", FAINT, width=1.3), key)
    for place, (values, mean, colour) in enumerate(zip(shown, matchup.gap.means, _COLOURS, strict=True)):
        for key, value in values.items():
            chart.dot(place, value, DotStyle("seed", colour, 3.2, hollow=True), f"{key}: {format_value(value)}")
        chart.dot(place, mean, DotStyle("value", colour, 5.5), f"mean: {format_value(mean)}")
    return chart.svg()
