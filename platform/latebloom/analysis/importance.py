"""How much each searched value matters for being among the best trials, by Optuna's PED-ANOVA.

That method uses only which trials are in the top, so a pruned trial's early value or a failure does not distort it.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from ..record.state import FAILURES, TrialState
from ..sweep.space import Choice, Dimension

FEWEST = 8
_MOST = 300  # bounds the cost
_TOP = 0.25


def position(dimension: Dimension, value: Any) -> float:
    """A choice's index, or the way along a range from 0 to 1."""
    spread = dimension.distribution
    if isinstance(spread, Choice):
        return spread.values.index(value)
    return min(max(spread.unit(value), 0.0), 1.0) if spread.high > spread.low else 0.0


def importances(ranking: Sequence[TrialState], dimensions: Sequence[Dimension]) -> dict[str, float]:
    """Shares that sum to 1, the largest first. Nothing if there are too few trials or values to compare."""
    tried = [trial for trial in ranking if trial.evaluations or trial.reason in FAILURES]
    if len(tried) < FEWEST or len(dimensions) < 2:
        return {}
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    spreads: dict[str, BaseDistribution] = {
        d.key: CategoricalDistribution(range(d.distribution.count))
        if isinstance(d.distribution, Choice)
        else FloatDistribution(0, 1)
        for d in dimensions
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    finally:
        optuna.logging.set_verbosity(verbosity)
    # Equal values share a rank, or the order in which ties happen to stand would look like an effect.
    ranks: dict[float | None, int] = {}
    for place, trial in enumerate(tried[:: -(-len(tried) // _MOST)]):
        at = {d.key: position(d, trial.point[d.key]) for d in dimensions if d.key in trial.point}
        rank = ranks.setdefault(trial.best_value if trial.usable else None, place)
        study.add_trial(optuna.create_trial(params=at, distributions={k: spreads[k] for k in at}, value=rank))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_TOP).evaluate(study)
    total = sum(found.values())
    ordered = sorted(found.items(), key=lambda item: (-item[1], item[0]))
    return {key: float(share / total) for key, share in ordered} if total > 1e-12 else {}
