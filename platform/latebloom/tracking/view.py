"""A saved view that opens MLflow on a sweep's ranked trials and their curves, and the links to it.

Without one, MLflow shows a single collapsed row. Its format is undocumented, so a link works without it too.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from latebloom.config.differences import flattened
from latebloom.storage.state import SweepState
from latebloom.tracking.names import SWEEP, safe_key

_PREFIX = "mlflow.sharedViewState."
_COLUMNS = 12
_CHARTS = 4


def _tag(sweep_id: str) -> str:
    return _PREFIX + sweep_id[:12]


def saved_view(state: SweepState, tracked_as: str) -> tuple[str, str] | None:
    """An experiment's tag and its value; None until there is something to show."""
    trials = [trial for trial in (state.averaged or state.trials).values() if trial.evaluations]
    if not trials:
        return None
    # A user's own Tuner does not say what it searches.
    keys = dict.fromkeys(key for trial in trials for key in trial.point or flattened(trial.params))
    params = [safe_key(key.removeprefix("params.")) for key in keys][:_COLUMNS]
    best = safe_key(f"best/{state.metric}")
    reported = trials[0].evaluations[0].metrics
    twin = state.metric.partition("/")[2]
    wanted = [f"full_train/{twin}" if f"full_train/{twin}" in reported else f"train/{twin}"]
    wanted += [name for name in reported if name.startswith("val/")]
    curves = list(dict.fromkeys([state.metric, *(name for name in wanted if name in reported)]))[:_CHARTS]
    charts = [_curve(state, name) for name in curves]
    if params:
        charts.append({"type": "PARALLEL", "selectedParams": params, "selectedMetrics": [best], "showAllRuns": True})
    shared = {"metricSectionId": "sweep", "isGenerated": False, "deleted": False, "runsCountToCompare": 10}
    view = {
        "searchFilter": f"tags.`{SWEEP}` = '{tracked_as}' and tags.role = 'trial'",
        "orderByKey": f"metrics.`{best}`",
        "orderByAsc": state.sign > 0,
        "selectedColumns": [
            f"metrics.`{best}`",
            *(f"params.`{key}`" for key in params),
            *(f"tags.`{key}`" for key in ("winner", "epochs", "reason")),
        ],
        "compareRunSections": [{"uuid": "sweep", "name": "Sweep", "display": True, "isReordered": True, "columns": 2}],
        "compareRunCharts": [{"uuid": f"chart{place}", **shared, **chart} for place, chart in enumerate(charts)],
        "isAccordionReordered": True,
    }
    named = {"name": "Ranked trials", "createdAt": int(state.created * 1000), "state": json.dumps(view)}
    return _tag(tracked_as), json.dumps(named)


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
    return {
        "curves": f"{table}&compareRunsMode=CHART",
        "table": table,
        "verdict": f"{home}/{parent.info.run_id}?{kind}",
    }
