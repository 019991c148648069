"""Random histories of a sweep whose trials are each the mean of three folds."""

import statistics

import pytest

import latebloom as lb
from support.histories import History, true_value

FOLDS = [0, 1, 2]


class AveragedHistory(History):
    def __init__(self, seed, dir):
        super().__init__(seed, dir)
        self.search["average_over"] = {"fold": FOLDS}
        self.failing /= 2

    def check_bound(self):
        state = self.run.state
        saved = [each for trial in state.trials.values() for each in trial.checkpoints.values()]
        frozen = {name for each in saved for name in each.frozen or ()}
        assert all((self.dir / "s/frozen" / name).exists() for name in frozen)

    def check_record(self):
        result = lb.load("s", self.dir)
        for trial in result.trials:
            assert [member.params["fold"] for member in trial.members] == FOLDS
            assert trial.epochs == min(member.epochs for member in trial.members)
            means = [
                statistics.fmean(true_value({**trial.params, "fold": fold}, 0, epoch) for fold in FOLDS)
                for epoch in range(1, trial.epochs + 1)
            ]
            assert [self.sign * row["val/loss"] for row in trial.history] == pytest.approx(means)
        configurations = [repr(sorted(trial.params.items())) for trial in result.trials]
        assert len(set(configurations)) == len(configurations) <= self.most_trials

    def check_finished(self, error):
        result = lb.load("s", self.dir)
        state = result._state
        assert not [trial for trial in state.trials.values() if trial.status.is_active]
        usable = [trial for trial in result.trials if trial.history and all(map(self.is_sound, trial.members))]
        assert (error is None) == bool(usable), error
        if usable and not self.search["confirm"]:
            assert self.sign * result.best.best_value == min(self.sign * trial.best_value for trial in usable)
        if usable and self.search["confirm"]:
            assert result.finalists
        if usable and self.can_save:
            assert all(member.checkpoint for member in result.best.members)
        if self.budget or "so the search stopped" in str(error):
            return
        for trial in usable:
            if trial.reason != "pruned":
                assert len({member.epochs for member in trial.members}) == 1, "a fold was left behind"
                assert trial.state == "paused" or trial.epochs == self.epochs
                assert trial.state != "paused" or self.search["scheduler"] == "promote"

    def is_sound(self, member):
        return member.reason not in ("error", "diverged") and not member._trial.has_open_error
