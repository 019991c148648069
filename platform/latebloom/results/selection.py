"""Who won, how surely, and what should give the reader pause."""

import shlex
from dataclasses import dataclass, field

from latebloom.config.averaging import describe_members
from latebloom.config.overrides import overrides_for_trial
from latebloom.results.confirmation import Finalist, compare_reruns, confirmed
from latebloom.results.formatting import listed
from latebloom.results.front import values_at_best
from latebloom.results.members import averaging_warnings, member_interval, model_warning, tied_with_winner
from latebloom.results.ranking import has_every_rerun, ranked
from latebloom.results.trade_offs import OnFront, describe_front, front_verdict, front_warnings
from latebloom.results.warnings import verdict_warnings
from latebloom.storage.state import SweepState
from latebloom.storage.status import INFEASIBLE, TrialStatus
from latebloom.storage.trial_state import TrialState


@dataclass(frozen=True)
class Selection:
    ranking: list[TrialState]  # the winner first, if there is one
    by_value: list[TrialState]  # the same trials by their values in the search, whatever the reruns show
    winner: TrialState | None
    finalists: list[Finalist]  # empty until confirmation is complete
    verdict: str  # a sentence on who won, and how surely
    warnings: list[str]
    front: list[OnFront] = field(default_factory=list)  # empty without several objectives


def select_winner(state: SweepState) -> Selection:
    finalists = confirmed(state)
    places = {finalist.trial: place for place, finalist in enumerate(finalists)}
    by_value = ranked(state)
    ranking = sorted(by_value, key=lambda trial: places.get(trial.name, len(places)))
    rerun_so_far = [] if finalists else _rerun_so_far(state, by_value)
    if rerun_so_far:  # These swap places among themselves, so that none leads which has lost on fresh seeds.
        names = [finalist.trial for finalist in rerun_so_far]
        best_first = iter(names)
        ranking = [state.whole(next(best_first)) if trial.name in names else trial for trial in by_value]
    if not ranking or not ranking[0].usable:
        nothing = f"No trial has a usable {state.metric}{' yet' if state.status == 'running' else ''}."
        return Selection(ranking, by_value, None, [], why_infeasible(state) or nothing, [])
    winner = ranking[0]
    verdict = " ".join([_verdict(state, ranking, finalists), *_failed_reruns(state, finalists)])
    if rerun_so_far and (interval := rerun_so_far[0].interval):
        verdict += (
            f" Of the {len(rerun_so_far)} trials that have all their reruns so far, {rerun_so_far[0].trial} has the "
            f"best mean on fresh seeds, {interval.mean:.5g}."
        )
    front = describe_front(state, has_reruns=bool(finalists))
    if front:
        verdict = f"{front_verdict(state, front)} By {state.metric} alone: {verdict}"
    warnings = [*verdict_warnings(state, winner), *front_warnings(state, front), *averaging_warnings(state)]
    warnings += model_warning(state, winner)
    return Selection(ranking, by_value, winner, finalists, verdict, warnings, front)


def _rerun_so_far(state: SweepState, by_value: list[TrialState]) -> list[Finalist]:
    """While an extended search has new finalists to confirm: those from before, if there are several."""
    names = {rerun.rerun_of for rerun in state.reruns}
    trials = [trial for trial in by_value if trial.name in names and trial.usable and has_every_rerun(state, trial)]
    return compare_reruns(state, trials) if len(trials) > 1 else []


def why_infeasible(state: SweepState) -> str | None:
    """For a sweep without a winner, if the constraints are the cause."""
    trials = [trial for trial in state.searched_trials if trial.status_label == INFEASIBLE]
    if not trials:
        return None
    closest = min(trials, key=lambda trial: (not trial.evaluations, state.goal.violation(values_at_best(trial))))
    why = "; ".join(state.goal.broken(values_at_best(closest))) if closest.evaluations else closest.detail.rstrip(".")
    return f"No trial meets the constraints. In {closest.name}, {why}."


def _verdict(state: SweepState, ranking: list[TrialState], finalists: list[Finalist]) -> str:
    winner, *others = ranking
    verb = "wins" if state.status == "finished" else "leads"
    when = "" if state.sweep.get("one_result") else f" at epoch {winner.best_epoch}"
    on_one_seed = f"{winner.name} {verb} with {state.metric} {winner.best_value:.5g}{when}"
    if not finalists and winner.members:
        return _averaged_verdict(state, ranking, verb, when)
    if not finalists:
        equal = [trial.name for trial in others if trial.usable and trial.best_value == winner.best_value]
        if equal:
            later = "" if state.sweep.get("one_result") else ", but not in fewer epochs"
            return f"{on_one_seed}, on one seed. {listed(equal)} reached the same value{later}."
        return f"{on_one_seed}, on one seed."

    interval = finalists[0].interval
    if interval is None:
        return f"{on_one_seed}, but its reruns on fresh seeds failed."
    seeds = sum(value is not None for value in finalists[0].values)
    score = (
        f"{state.metric} {interval.mean:.5g} (95% interval {interval.low:.5g} to {interval.high:.5g}) "
        f"over {seeds} fresh seeds"
    )
    if tied := [finalist.trial for finalist in finalists if finalist.tied]:
        if all(finalist.values == finalists[0].values for finalist in finalists if finalist.tied):
            return f"A tie: {listed([winner.name, *tied])} have the same {score}."
        return f"A tie: {winner.name} has the best mean, {score}, but chance can explain its lead over {listed(tied)}."
    rivals = finalists[1:]
    if unknown := [rival.trial for rival in rivals if rival.behind is None and rival.failures <= finalists[0].failures]:
        return f"{winner.name} {verb} with {score}, but too few reruns ended to compare it with {listed(unknown)}."
    if rivals:
        return f"{winner.name} {verb} with {score}, ahead of every other finalist."
    return f"{winner.name} {verb} with {score}."


def _averaged_verdict(state: SweepState, ranking: list[TrialState], verb: str, when: str) -> str:
    winner = ranking[0]
    interval = member_interval(state, winner)
    span = f" (95% interval {interval.low:.5g} to {interval.high:.5g})" if interval else ""
    runs = describe_members(state.sweep["search"]["average_over"])
    score = f"{state.metric} {winner.best_value:.5g}{span}{when}, the mean of {runs}"
    if tied := tied_with_winner(state, ranking):
        return f"A tie: {winner.name} has the best {score}, but chance can explain its lead over {listed(tied)}."
    return f"{winner.name} {verb} with {score}."


def _failed_reruns(state: SweepState, finalists: list[Finalist]) -> list[str]:
    sentences = []
    for finalist in finalists:
        if finalist.diverged:
            seeds = f"{finalist.diverged} of {len(finalist.values)} seeds"
            sentences.append(f"{finalist.trial} diverged on {seeds}, which counts against it.")
        if finalist.infeasible:
            seeds = f"{finalist.infeasible} of {len(finalist.values)} seeds"
            sentences.append(f"{finalist.trial} broke a constraint or was skipped on {seeds}, which counts against it.")
    names = {finalist.trial for finalist in finalists}
    errors = [rerun for rerun in state.reruns if rerun.rerun_of in names and rerun.status is TrialStatus.ERROR]
    if errors:
        sentences.append(
            f"{listed([rerun.name for rerun in errors])} failed with an error, which counts against no finalist "
            f"({errors[0].detail.strip()[:200].rstrip('.')}). Run the same command to try again."
        )
    return sentences


def reproduce_command(state: SweepState, trial: TrialState) -> str | None:
    """The command that trains this configuration alone; None for a sweep that was built in code."""
    given = [argument for argument in state.environment.arguments or () if not argument.startswith("name=")]
    if not given:
        return None
    values = overrides_for_trial(state.sweep, state.whole(trial.name))
    replaced = {value.partition("=")[0] for value in values}
    given[1:] = [override for override in given[1:] if override.partition("=")[0] not in replaced]
    return shlex.join(["latebloom", "train", *given, *values, f"name={state.name}-{trial.name}"])
