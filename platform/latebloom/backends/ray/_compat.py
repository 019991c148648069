"""A TorchTrainer without the detached actors that Train would leave on a standing cluster."""

from typing import Any

from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

from latebloom.backends.ray.failures import leave_quietly

_TorchTrainer: Any = TorchTrainer  # A type checker sees Train's first version.


class _Uncoordinated(FixedScalingPolicy):
    """Train's coordinator never ends, and holds nodes for minutes after a run was killed.

    The autoscaler sees the group's pending placement group without it.
    """

    def after_controller_start(self, train_run_context: Any) -> None:
        leave_quietly()

    def _maybe_send_resource_request(self) -> None:
        pass


class GroupTrainer(_TorchTrainer):
    """`cleaner` is Train's actor that frees the placement group if the caller dies. It needs the dashboard."""

    def __init__(self, *arguments: Any, cleaner: bool, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._cleaner = cleaner

    def _initialize_and_run_controller(self, **given: Any) -> Any:
        kept = [c for c in given["callbacks"] if self._cleaner or not isinstance(c, PlacementGroupCleanerCallback)]
        ours = {"callbacks": kept, "scaling_policy": _Uncoordinated(self.scaling_config)}
        return super()._initialize_and_run_controller(**(given | ours))
