"""How much each searched value matters for being among the best trials, by Optuna's PED-ANOVA.

Optuna is told only which trials are in the top, so a pruned trial's early value or a failure does not distort it.
"""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from latebloom.config.space import Choice, Dimension, Range
from latebloom.config.space_changes import is_number
from latebloom.storage.trial_state import TrialState

FEWEST_TRIALS = 8
_MOST_TRIALS = 2000  # A larger search is sampled evenly along its ranking.
_TOP_FRACTION = 0.25
_GRID_CELLS = 50  # the most that Optuna tells apart in a range


@dataclass(frozen=True)
class _Column:
    """One dimension as whole numbers, since Optuna refuses unhashable choices and values off a range's steps."""

    cells: dict[str, int]  # by the name of each trial that has the dimension
    count: int  # of possible cells


def importances(ranking: Sequence[TrialState], dimensions: Sequence[Dimension]) -> dict[str, float]:
    """Fractions that sum to 1, the largest first. Nothing if there are too few trials or values to compare."""
    tried = [trial for trial in ranking if trial.evaluations or trial.status.is_failed]
    if len(tried) < FEWEST_TRIALS or len(dimensions) < 2:
        return {}
    tried = tried[:: math.ceil(len(tried) / _MOST_TRIALS)]
    top = _top_trials(tried)
    if not top or len(top) == len(tried):
        return {}

    used_by_top = [dimension for dimension in dimensions if any(dimension.key in trial.point for trial in top)]
    scores = _ped_anova(tried, top, used_by_top)
    total = sum(scores.values())
    if total <= 1e-12:
        return {}
    return {key: scores[key] / total for key in sorted(scores, key=lambda key: -scores[key])}


def _top_trials(ranking: list[TrialState]) -> list[TrialState]:
    """Ties with the last of the top belong to it, or the order in which they stand would look like an effect."""
    count = math.ceil(_TOP_FRACTION * len(ranking))
    cutoff = ranking[count - 1].best_value
    tied = [trial for trial in ranking[count:] if trial.best_value == cutoff]
    return [trial for trial in ranking[:count] + tied if trial.usable]


def _ped_anova(tried: list[TrialState], top: list[TrialState], dimensions: list[Dimension]) -> dict[str, float]:
    """A score for each dimension, in their order."""
    import optuna  # Its importance package loads scikit-learn, which a small search need not wait for.

    top_names = {trial.name for trial in top}
    columns = {dimension.key: _column(dimension, tried, top_names) for dimension in dimensions}
    distributions = {key: optuna.distributions.IntDistribution(0, column.count - 1) for key, column in columns.items()}
    optuna_trials = []
    for trial in tried:
        params = {key: column.cells[trial.name] for key, column in columns.items() if trial.name in column.cells}
        optuna_trials.append(
            optuna.create_trial(
                params=params,
                distributions={key: distributions[key] for key in params},
                value=0 if trial.name in top_names else 1,
            )
        )

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            study = optuna.create_study(direction="minimize")
            study.add_trials(optuna_trials)
            # Optuna keeps whatever ties with the trial at the quantile, so any quantile within the top selects it all.
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.5 * len(top) / len(tried))
            # Normalising would turn scores that are all 0 into equal fractions.
            scores = optuna.importance.get_param_importances(study, evaluator=evaluator, normalize=False)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return {dimension.key: scores.get(dimension.key, 0.0) for dimension in dimensions}


def _column(dimension: Dimension, tried: list[TrialState], top_names: set[str]) -> _Column:
    distribution = dimension.distribution
    values = {trial.name: trial.point[dimension.key] for trial in tried if dimension.key in trial.point}
    if isinstance(distribution, Choice):
        positions = {name: distribution.position(value) for name, value in values.items()}
        return _choice_column({name: -1 if place is None else place for name, place in positions.items()}, top_names)
    # A trial from before the key was searched may have had no number for it, as with a `clip_norm` of null.
    return _range_column(distribution, {name: value for name, value in values.items() if is_number(value)})


def _choice_column(choices: dict[str, int], top_names: set[str]) -> _Column:
    """The choices that were tried, in the order of how often they reached the top.

    Optuna smooths its own categories so strongly that, at 24 trials, a choice that alone decides the result usually
    comes behind a range that has no effect. In this order it smooths only between choices that did about as well.
    """
    times_tried = Counter(choices.values())
    times_in_top = Counter(choice for name, choice in choices.items() if name in top_names)
    order = sorted(times_tried, key=lambda choice: times_in_top[choice] / times_tried[choice])
    return _Column({name: order.index(choice) for name, choice in choices.items()}, len(order))


def _range_column(distribution: Range, values: dict[str, float]) -> _Column:
    """A cell for each value if there are few, and otherwise equal cells on the range's own scale."""
    if distribution.high == distribution.low:
        return _Column(dict.fromkeys(values, 0), 1)
    if distribution.count is not None and distribution.count <= _GRID_CELLS:
        count = distribution.count
        positions = {name: (value - distribution.low) / (distribution.step or 1) for name, value in values.items()}
    else:
        count = _GRID_CELLS
        positions = {name: distribution.unit(value) * (count - 1) for name, value in values.items()}
    return _Column({name: min(max(round(position), 0), count - 1) for name, position in positions.items()}, count)
