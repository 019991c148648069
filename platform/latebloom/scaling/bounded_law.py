"""A transfer law that knows each parameter's scale, and predicts nothing that the parameter cannot be."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from latebloom.scaling.parameter_scales import Scale
from latebloom.scaling.searched_runs import SearchedRuns
from latebloom.scaling.transfer import Estimate, Prediction, TransferLaw


class BoundedLaw(TransferLaw):
    """Predictions name each parameter as the user did. The rest names one that is fitted as `1 - beta2` so."""

    def __init__(
        self,
        law: TransferLaw,
        scales: Mapping[str, Scale],
        withheld: Mapping[str, str],
        target: tuple[float, float] | None,
    ) -> None:
        vars(self).update(vars(law))  # It takes over the finished fit.
        self._scales = scales
        self._withheld = withheld
        self.target = target  # the size and data of a ladder's

    def predict(self, size: float, data: float) -> Prediction:
        prediction = super().predict(size, data)
        params = {}
        warnings = list(prediction.warnings)
        for name, scale in self._scales.items():
            estimate = prediction.params[_fitted_name(name, scale)]
            if scale.kind == "complement":
                estimate = _complement(estimate)
            if name in self._withheld:
                estimate = Estimate(value=None, low=None, high=None, nearest=0.0, withheld=self._withheld[name])
            params[name] = _bounded(name, estimate, scale)
            if estimate.value is not None and estimate.value < scale.floor:
                warnings.append(f"the law puts {name} at {estimate.value:.3g}, so it is given as {scale.floor:g}.")
            elif (value := params[name].value) is not None and self._passes_one(name, value):
                warnings.append(f"{name} is predicted above 1, which no run tried. Check that it can be.")
        return replace(prediction, params=params, warnings=warnings)

    def figure(self, predictions: Sequence[Prediction] = ()) -> Figure:
        return super().figure(self._as_fitted(predictions))

    def plot(self, path: str | os.PathLike[str], predictions: Sequence[Prediction] = ()) -> None:
        super().plot(path, self._as_fitted(predictions))

    def _passes_one(self, name: str, value: float) -> bool:
        return value > 1 and self.runs.params[name].max() <= 1

    def _as_fitted(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        fitted = []
        for prediction in predictions:
            params = {}
            for name, scale in self._scales.items():
                estimate = prediction.params[name]
                params[_fitted_name(name, scale)] = _complement(estimate) if scale.kind == "complement" else estimate
            fitted.append(replace(prediction, params=params))
        return fitted


def with_complements(runs: SearchedRuns, scales: Mapping[str, Scale]) -> SearchedRuns:
    params = {
        _fitted_name(name, scale): 1 - runs.params[name] if scale.kind == "complement" else runs.params[name]
        for name, scale in scales.items()
    }
    return replace(runs, params=params)


def _fitted_name(name: str, scale: Scale) -> str:
    return f"1 - {name}" if scale.kind == "complement" else name


def _complement(estimate: Estimate) -> Estimate:
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return replace(estimate, nearest=1 - estimate.nearest)
    return Estimate(
        value=1 - estimate.value, low=1 - estimate.high, high=1 - estimate.low, nearest=1 - estimate.nearest
    )


def _bounded(name: str, estimate: Estimate, scale: Scale) -> Estimate:
    """The floor, such as no dropout, is a setting that can be used. The ceiling, such as a momentum of 1, is none."""
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return estimate
    if estimate.value >= scale.ceiling:
        why = (
            f"the law puts {name} at {estimate.value:.3g}, and it seems to be a share, which stays below 1. "
            "Search a size nearer to the target."
        )
        return Estimate(value=None, low=None, high=None, nearest=estimate.nearest, withheld=why)
    value, low, high = (
        min(max(each, scale.floor), scale.ceiling) for each in (estimate.value, estimate.low, estimate.high)
    )
    return replace(estimate, value=value, low=low, high=high)
