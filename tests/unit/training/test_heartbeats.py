"""Signs of life from evaluations, without which a search takes a trial for hung."""

import pytest
import torch

from latebloom.config.loop_settings import Goal, LoopSettings
from latebloom.training.evaluation import score_baselines, score_split
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext
from latebloom.training.trainer import Trainer
from support.loop_tasks import Blobs, drive, same


class Reading(Blobs):
    """Counts the batches of evaluation that it has worked on."""

    def __init__(self):
        super().__init__(train=8, val=13)
        self.worked = 0

    def evaluate(self, model, split, evaluator):
        def read():
            return sum(self.guess(batch).numel() for batch in evaluator.batches(split, 1))

        return {"read": read(), "once": evaluator.once(read), **evaluator.score(split)}

    def forward(self, model, batch):
        self.worked += not model.training
        return model(batch[0])

    def guess(self, batch):
        self.worked += 1
        return torch.zeros(len(batch[0]), 3)

    def baselines(self, hp):
        return {"zero": self.guess}


@pytest.mark.parametrize(
    ("work", "loop", "batches"),
    [
        pytest.param(lambda learner: list(Trainer(learner, Goal()).run(1)), {}, 30, id="evaluation"),
        pytest.param(lambda learner: list(Trainer(learner, Goal()).run(1)), {"max_steps": 1}, 30, id="after a stop"),
        pytest.param(lambda learner: score_split(learner, "test"), {}, 21, id="test"),
        pytest.param(lambda learner: score_baselines(learner, "val"), {}, 4, id="baselines"),
    ],
)
def test_every_batch_of_an_evaluation_has_its_heartbeat(work, loop, batches):
    task, beats = Reading(), set()
    settings = LoopSettings(epochs=2, full_train=False, **loop)
    work(Learner(task, {"batch_size": 4}, settings, DistributedContext(), heartbeat=lambda: beats.add(task.worked)))
    assert task.worked == batches
    assert beats >= set(range(batches))


def test_an_interruption_cuts_batches_short_and_the_evaluation_is_done_after_the_resume():
    task, options = Reading(), {"epochs": 1, "full_train": False}
    before = drive(task, halt=5, **options)
    assert (task.worked, before.metrics) == (3, {})
    same(drive(task, saved=before.saved, **options).metrics, drive(task, **options).metrics)
