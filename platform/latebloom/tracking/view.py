"""A saved view that opens MLflow on a sweep's ranked trials and their curves, and the links to it.

Without one, MLflow shows a single collapsed row. Its format is undocumented, so a link works without it too.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from latebloom.config.differences import flattened
from latebloom.config.space_changes import space_of
from latebloom.results.formatting import short_key
from latebloom.results.report import FILE as REPORT
from latebloom.storage.state import SweepState
from latebloom.storage.trial_state import TrialState
from latebloom.tracking.names import ORDER, RERUNS, SOURCE, STATE, SWEEP, safe_key

_PREFIX = "mlflow.sharedViewState."
_NAME_COLUMN = "attributes.`Run Name`"
_COLUMN_WIDTH = 200  # In a narrower one, 1.38e-05 with all its digits is cut to 1.38.
_COLUMNS = 12
_CHARTS = 4


def _tag(sweep_id: str) -> str:
    return _PREFIX + sweep_id[:12]


def saved_view(state: SweepState, tracked_as: str) -> tuple[str, str]:
    """An experiment's tag and its value. It is whole before any trial has a result, as a link may be opened by then."""
    trials = [trial for trial in state.searched_trials if trial.evaluations]
    searched = _searched_params(state, trials)
    best = safe_key(f"best/{state.metric}")
    charts = [_curve(state, name) for name in _curve_metrics(state, trials)]
    # Parallel coordinates leave out each run that lacks one of the axes.
    if axes := [key for key, is_in_all in searched.items() if is_in_all][:_COLUMNS]:
        charts.append({"type": "PARALLEL", "selectedParams": axes, "selectedMetrics": [best], "showAllRuns": True})
    columns = [
        f"tags.`{STATE}`",
        *([f"tags.`{RERUNS}`"] if state.sweep["search"]["confirm"] else []),
        *(f"metrics.`{safe_key(f'best/{name}')}`" for name in (state.metric, *state.goal.also_needs)),
        "tags.`epochs`",
        *(f"params.`{key}`" for key in list(searched)[:_COLUMNS]),
    ]
    shared = {"metricSectionId": "sweep", "isGenerated": False, "deleted": False, "runsCountToCompare": 10}
    view = {
        "searchFilter": f"tags.`{SWEEP}` = '{tracked_as}' and tags.role = 'trial'",
        "orderByKey": f"tags.`{ORDER}`",
        "orderByAsc": True,
        "selectedColumns": columns,
        "columnOrder": [_NAME_COLUMN, *columns],
        "columnWidths": dict.fromkeys(columns, _COLUMN_WIDTH) | {_NAME_COLUMN: 130, "tags.`epochs`": 90},
        "compareRunSections": [{"uuid": "sweep", "name": "Sweep", "display": True, "isReordered": True, "columns": 1}],
        "compareRunCharts": [{"uuid": f"chart{place}", **shared, **chart} for place, chart in enumerate(charts)],
        "isAccordionReordered": True,
    }
    named = {"name": "Ranked trials", "createdAt": int(state.created * 1000), "state": json.dumps(view)}
    return _tag(tracked_as), json.dumps(named)


def _searched_params(state: SweepState, trials: list[TrialState]) -> dict[str, bool]:
    """By their names in MLflow: whether every trial has it. A user's own Tuner does not say what it searches."""
    dimensions = space_of(state.sweep).dimensions
    is_always = {short_key(dimension.key): not dimension.when for dimension in dimensions}
    for trial in trials:
        for key in trial.point or flattened(trial.params):
            is_always.setdefault(short_key(key), True)
    for trial in trials if len(state.spaces) > 1 or not dimensions else ():
        for key in is_always.keys() - flattened(trial.params).keys() - flattened(trial.loop, "loop.").keys():
            is_always[key] = False
    return {safe_key(key): always for key, always in is_always.items()}


def _curve_metrics(state: SweepState, trials: list[TrialState]) -> list[str]:
    reported = trials[0].evaluations[0].metrics if trials else {}
    twin = state.metric.partition("/")[2]
    wanted = [f"full_train/{twin}" if f"full_train/{twin}" in reported else f"train/{twin}"]
    wanted += [name for name in reported if name.startswith("val/")]
    return list(dict.fromkeys([state.metric, *(name for name in wanted if name in reported)]))[:_CHARTS]


def _curve(state: SweepState, metric: str) -> dict[str, Any]:
    loss = "loss" in metric and all(value > 0 for value in _values(state, metric))
    return {
        "type": "LINE",
        "metricKey": safe_key(metric),
        "displayName": safe_key(metric),
        "scaleType": "log" if loss else "linear",
        "xAxisKey": "step",
        "xAxisScaleType": "linear",
        "yAxisKey": "metric",
        "lineSmoothness": 0,
        "displayPoints": False,
        "selectedXAxisMetricKey": "",
        "range": {},
    }


def _values(state: SweepState, metric: str) -> Iterable[float]:
    """Each trial's latest, unless it is NaN."""
    latest = (trial.evaluations[-1].metrics.get(metric, 1) for trial in state.trials.values() if trial.evaluations)
    return (value for value in latest if not math.isnan(value))


def latest_parent(client: Any, experiment_id: str) -> Any:
    """The run of the experiment's newest sweep, or None."""
    found = client.search_runs([experiment_id], "tags.role = 'sweep'", max_results=1, order_by=["start_time DESC"])
    return found[0] if found else None


def links(experiment: Any, parent: Any, address: str) -> dict[str, str]:
    """By what they show, the main one first."""
    home = f"{address.rstrip('/')}/#/experiments/{experiment.experiment_id}/runs"
    kind = "workflowType=machine_learning"
    if parent is None or SWEEP not in parent.data.tags:
        return {"runs": f"{home}?{kind}"}
    tag = _tag(parent.data.tags[SWEEP])
    table = f"{home}?{kind}"
    if tag in experiment.tags:
        table += f"&viewStateShareKey={tag.removeprefix(_PREFIX)}"
    report = f"{home}/{parent.info.run_id}/artifacts/{REPORT}?{kind}"
    return {
        **({"report": report} if SOURCE in parent.data.tags else {}),  # A user's own Tuner has none.
        "table": table,
        "curves": f"{table}&compareRunsMode=CHART",
        "verdict": f"{home}/{parent.info.run_id}?{kind}",
    }
