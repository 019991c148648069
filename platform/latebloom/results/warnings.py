"""What the record shows that should give the reader of a verdict pause."""

import itertools
import math

from latebloom.config.direction import direction_warning
from latebloom.config.space import Dimension
from latebloom.config.space_changes import Placement, space_of
from latebloom.results.edges import winners_edges
from latebloom.results.formatting import count_of, format_value, winner_word
from latebloom.results.pretrained import pretrained_warning
from latebloom.results.tried_space import tried_dimensions
from latebloom.results.widening import widening_advice
from latebloom.samplers.base import TPE_STARTUP
from latebloom.storage.state import SweepState
from latebloom.storage.status import TrialStatus
from latebloom.storage.trial_state import TrialState

_MOST_CURVES = 200


def standing_warnings(state: SweepState) -> dict[str, str]:
    """By topic, those that do not depend on who wins. A running search shows each as it appears."""
    warnings = {topic: text for topic, text in state.warnings.items() if not topic.startswith("test/")}
    if text := _wrong_direction(state):
        warnings["direction"] = text
    if text := _seed_ignored(state):
        warnings["seed_ignored"] = text
    useless = {}
    for key in _without_effect(state):
        useless[key] = (
            f"{key} has no effect: trials that differ in it have the same curve to the last digit. "
            + remedy_for(key, is_task=not state.pausing)
        )
    for key, was_read in state.params_read.items():
        if not was_read:
            useless[key] = unread_warning(key, is_task=not state.pausing)
    searched = {dimension.key for dimension in space_of(state.sweep).dimensions} if useless else set()
    return warnings | {f"useless/{key}": text for key, text in useless.items() if key in searched}


def useless_keys(standing: dict[str, str]) -> set[str]:
    """Those that `standing_warnings` has found to be unread, or to change nothing."""
    return {topic.removeprefix("useless/") for topic in standing if topic.startswith("useless/")}


def verdict_warnings(state: SweepState, winner: TrialState) -> list[str]:
    standing = standing_warnings(state)
    return [*standing.values(), *_closing_warnings(state, winner), *_edge_warnings(state, winner, standing)]


def warnings_but_edges(state: SweepState, winner: TrialState) -> list[str]:
    return [*standing_warnings(state).values(), *_closing_warnings(state, winner)]


def _closing_warnings(state: SweepState, winner: TrialState) -> list[str]:
    closing = [_unguided_tpe(state), _errors(state), _all_end_early(state), other_weights_warning(winner.model_run)]
    closing.append(pretrained_warning(state, winner))
    closing += [state.warnings.get(f"test/{run.name}") for run in winner.runs if run.test is None]
    closing.append(_outside_warning(state, winner))
    return list(filter(None, closing))


def unread_warning(key: str, when: str = "so far", is_task: bool = True) -> str:
    return (
        f"{key} is searched, but the {'task' if is_task else 'code'} has not read it {when}. {remedy_for(key, is_task)}"
    )


def remedy_for(key: str, is_task: bool = True) -> str:
    name = key.removeprefix("params.")
    if name.endswith("seed"):
        return "To vary the seed, search loop.seed."
    if is_task and name in ("learning_rate", "learningrate", "rate"):
        return "The default optimizer reads params.lr."
    if name in ("epochs", "num_epochs", "max_epochs"):
        return "The length of training is loop.epochs."
    return f"Make the {'task' if is_task else 'code'} use it, or stop searching it."


def random_tpe_warning(trials: int) -> str:
    return (
        f"TPE draws at random until {TPE_STARTUP} trials have a result, so with these {trials} trials it is random "
        "search. Raise search.trials to 30 or more, well above the number that run at once."
    )


def is_repeated(first: float, second: float) -> bool:
    """Whether an epoch that was trained twice gave the same value, but for rounding."""
    return math.isclose(first, second, rel_tol=1e-3)


def other_weights_warning(trial: TrialState) -> str | None:
    """If its best checkpoint is not the model that gave its best value.

    A best is held in memory for a while, and is lost with its worker until that epoch is trained again.
    """
    saved = trial.checkpoints.get(trial.best_checkpoint or "")
    if saved is None and trial.has_lost_weights:
        return f"{trial.name}'s model was removed to meet `keep`. Run the same command to train it again."
    if saved is None or trial.best is None:
        return None
    if saved.step == trial.best.step:
        again = trial.retrained_best
        if again is None or again.time > saved.time or is_repeated(trial.best_value or 0.0, again.value):
            return None
        return (
            f"{trial.name}'s checkpoint comes from training it again, and scores {again.value:.5g}. The weights that "
            f"gave its best value, {trial.best_value:.5g}, are not stored."
        )
    remedy = "" if trial.status.is_finished else " They are stored when the search goes on."
    return (
        f"{trial.name}'s checkpoint is of epoch {saved.epoch}, and its best value of epoch {trial.best.epoch}, whose "
        f"weights are not stored.{remedy}"
    )


def short_curve_warning(metric: str, given: int, horizon: int, is_pattern: bool) -> str:
    bars = " A line that is redrawn, such as a progress bar, gives just one." if is_pattern else ""
    return (
        f"The code ends after {count_of(given, 'value')} of {metric}, and loop.epochs is {horizon}. Each value counts "
        f"as an epoch, so unless it is meant to stop early, set loop.epochs to their number.{bars}"
    )


def searched_dimensions(state: SweepState) -> tuple[Dimension, ...]:
    """For showing the trials: wide enough for every one, also those from before the space changed."""
    return tried_dimensions(space_of(state.sweep), state.searched_trials)


def _unguided_tpe(state: SweepState) -> str | None:
    trials = state.searched_trials
    if state.sweep["search"].get("sampler") != "tpe" or state.status != "finished" or not trials[0].point:
        return None
    if state.earlier:
        return None
    last_sampled = trials[-1].created
    known = 0
    for trial in trials:
        if trial.evaluations:
            known += trial.evaluations[0].time < last_sampled
        elif trial.status.is_failed:
            known += trial.updated < last_sampled
    return random_tpe_warning(len(trials)) if known < TPE_STARTUP else None


def _errors(state: SweepState) -> str | None:
    trials = state.searched_trials
    failed = [trial for trial in trials if trial.status is TrialStatus.ERROR]
    if not failed:
        return None
    first = failed[0]
    detail = first.detail.strip()
    shown = detail.rstrip(".") if len(detail) <= 400 else f"{detail[:400]}.."
    has_budget = any(state.sweep["search"].get("budget", {}).values())
    budget = ", if the budget is not spent" if has_budget else ""
    return (
        f"{len(failed)} of {len(trials)} trials ended in an error and could not win, such as {first.name}: "
        f"{shown}. Once the cause is mended, --accept-edits makes the same command train them again{budget}."
    )


def _all_end_early(state: SweepState) -> str | None:
    ended = [trial for trial in state.searched_trials if trial.status.is_finished and trial.usable]
    lengths = {trial.epochs for trial in ended if trial.status is not TrialStatus.PRUNED}
    is_own_end = all(trial.reason in ("finished", "pruned") for trial in ended)
    if not state.pausing or not is_own_end or len(lengths) != 1 or len(ended) < 2:
        return None
    is_pattern = state.metric in state.sweep.get("metrics", {})
    return short_curve_warning(state.metric, lengths.pop(), state.sweep["loop"]["epochs"], is_pattern)


def _wrong_direction(state: SweepState) -> str | None:
    trained = (trial for trial in state.trials.values() if len(trial.evaluations) > 1)
    curves = []
    for trial in itertools.islice(trained, _MOST_CURVES):
        rows = [evaluation.metrics for evaluation in trial.evaluations[:10]]
        curves.append([(row.get("train/loss", math.nan), row.get(state.metric, math.nan)) for row in rows])
    return direction_warning(state.metric, state.sweep["mode"], curves)


def _seed_ignored(state: SweepState) -> str | None:
    """A function or a script may well set a seed of its own."""
    curves: dict[str, list[str]] = {}
    for rerun in state.reruns if state.pausing else ():
        if rerun.status.is_finished and rerun.usable:
            curves.setdefault(str(rerun.rerun_of), []).append(_outcome(state, rerun, len(rerun.evaluations) - 1))
    compared = [each for each in curves.values() if len(each) > 1]
    if not compared or any(len(set(each)) > 1 for each in compared):
        return None
    remedy = 'pass it "{seed}" in the command' if "command" in state.sweep else "use trial.seed"
    return (
        "The finalists' reruns are the same on every seed, so their intervals say nothing of chance. "
        f"If the code sets a seed of its own, {remedy}."
    )


def _without_effect(state: SweepState) -> list[str]:
    """Keys in which two finished trials differ though their curves do not, and that no other pair shows to matter."""
    by_curve: dict[str, list[TrialState]] = {}
    for trial in state.searched_trials:
        if trial.status is TrialStatus.COMPLETED and trial.evaluations:
            by_curve.setdefault(_outcome(state, trial, len(trial.evaluations) - 1), []).append(trial)
    differences: set[frozenset[str]] = set()
    for first, *others in by_curve.values():
        if state.pausing and not _is_beyond_chance(state, first, is_common_to_all=len(by_curve) == 1 < len(others)):
            continue
        for other in others:
            shared = first.point.keys() & other.point.keys()
            differences.add(frozenset(key for key in shared if first.point[key] != other.point[key]))
    suspects = {key for key in frozenset().union(*differences) if not _is_seen_to_matter(state, {key})}
    if len(suspects) > 1 and _is_seen_to_matter(state, suspects):  # Some of them matter, and a metric has saturated.
        suspects = {key for key in suspects if frozenset({key}) in differences}
    return sorted(suspects)


def _is_beyond_chance(state: SweepState, trial: TrialState, is_common_to_all: bool) -> bool:
    """A function or a script may give just one value, or a rounded one, which two trials can share by chance."""
    return is_common_to_all or len({evaluation.metrics[state.metric] for evaluation in trial.evaluations}) > 2


def _is_seen_to_matter(state: SweepState, keys: set[str]) -> bool:
    """Whether two trials that differ in nothing else have different curves."""
    outcomes: dict[tuple[str, int], str] = {}
    for trial in state.searched_trials:
        if keys.isdisjoint(trial.point) or not trial.evaluations:
            continue
        rest = repr(sorted(item for item in trial.point.items() if item[0] not in keys))
        for index in {0, len(trial.evaluations) - 1}:
            outcome = _outcome(state, trial, index)
            if outcomes.setdefault((rest, trial.evaluations[index].epoch), outcome) != outcome:
                return True
    return False


def _outcome(state: SweepState, trial: TrialState, index: int) -> str:
    """Any difference in training shows in the last digits of these."""
    if state.pausing:
        return repr([evaluation.metrics[state.metric] for evaluation in trial.evaluations[: index + 1]])
    metrics = trial.evaluations[index].metrics
    return repr([metrics.get(name) for name in (state.metric, "train/loss", "weight_norm/total")])


def _outside_warning(state: SweepState, winner: TrialState) -> str | None:
    keys = Placement.in_recorded(state.sweep, state.searched_trials).outside_keys(winner.point)
    if not keys or winner.origin == "added":
        return None
    values = ", ".join(f"{key}={format_value(winner.point[key])}" for key in keys)
    return f"The winner dates from before the space changed, and lies outside it now: {values}."


def _edge_warnings(state: SweepState, winner: TrialState, standing: dict[str, str]) -> list[str]:
    """The last ends in one command that widens them all."""
    edges = winners_edges(state, winner, but=useless_keys(standing))
    whose = winner_word(state)
    texts = [
        f"The {whose}'s {dimension.key} ({winner.point[dimension.key]:.4g}) is at the {edge} edge of its range; "
        "better values may lie beyond it."
        for dimension, edge in edges
    ]
    if advice := widening_advice(state, edges):
        texts[-1] += f" {advice}"
    return texts
