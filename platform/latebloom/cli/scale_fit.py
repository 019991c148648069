"""`latebloom scale fit`: fit a scaling law, and test it on the largest runs."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from latebloom.cli.options import Dir, Json
from latebloom.cli.printing import print_json, print_table
from latebloom.errors import InputError

if TYPE_CHECKING:
    from latebloom.scaling.law import Forecast, ScalingLaw

_HELD_OUT_SHOWN = 12
_WIDEST_INTERVAL = 1e6  # as a ratio between its ends
_LARGEST_FORECAST = 1e30
_HELD_OUT_HOW = {
    "where": "the largest runs, that --where left out",
    "refit": "the largest runs, predicted by a second fit without them",
    "target": "the ladder's target",
}

Table = Annotated[
    str, typer.Argument(help="A CSV or Parquet file with a row per run, or the name or folder of a sweep or a ladder.")
]
Size = Annotated[str | None, typer.Option(metavar="COL", help="Model size. For a sweep: parameters.")]
Data = Annotated[str | None, typer.Option(metavar="COL", help="Data trained on. For a sweep: samples.")]
Where = Annotated[
    list[str] | None, typer.Option(metavar="CONDITION", help="Keep rows such as 'params<1e9'. Repeatable.")
]
Decimal = Annotated[str | None, typer.Option(metavar="MARK", help="A CSV's decimal mark, if it is unclear.")]


def fit(
    table: Table,
    size: Size = None,
    data: Data = None,
    loss: Annotated[str | None, typer.Option(metavar="COL", help="The loss. For a sweep: best_value.")] = None,
    where: Where = None,
    best: Annotated[bool, typer.Option("--best", help="Take only the best run of each size and data.")] = False,
    forecast: Annotated[
        list[str] | None, typer.Option(metavar="SIZE[:DATA]", help="Forecast the loss, as for 7e9:1e12. Repeatable.")
    ] = None,
    budget: Annotated[float | None, typer.Option(help="Split this much compute between size and data.")] = None,
    cost: Annotated[float, typer.Option(help="Compute for one unit of size on one unit of data.")] = 6,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the fit in a .png, .svg or .pdf.")] = None,
    decimal: Decimal = None,
    dir: Dir = "runs",
    as_json: Json = False,
) -> None:
    """Fit L = E + A/size^alpha + B/data^beta, and test it on the largest runs."""
    from latebloom.scaling.law import fit_scaling_law
    from latebloom.scaling.line_fit import LineFit

    targets = [read_target("--forecast", text) for text in forecast or ()]
    law = fit_scaling_law(table, size, data, loss, where=where or (), dir=dir, decimal=decimal, best=best)
    forecasts = [law.forecast(*target) for target in targets]
    split = None if budget is None else law.best_split(budget, cost)
    warnings = list(law.warnings)
    if isinstance(law, LineFit):
        warnings += [text for one in forecasts for text in law.forecast_warnings(one)]
    if any(_undetermined(one) for one in [*forecasts, split] if one):
        warnings.append(
            "these runs do not determine the best amounts for a forecast so far from them. "
            "Widen their range, or name both amounts, as in --forecast SIZE:DATA."
        )
    if plot:
        law.plot(plot)
    if as_json:
        best_split = {"budget": budget, "cost": cost, **asdict(split)} if split else None
        asked = {"forecasts": [asdict(one) for one in forecasts], "best_split": best_split}
        print_json({**law.as_dict(), "warnings": warnings, **asked})
        return
    _print_law(law, law.formula if isinstance(law, LineFit) else None)
    for one in forecasts:
        which = ", on the data that suits its size best" if "data" in one.intervals else ""
        print(f"\nForecast{which}:\n{_describe(one, law)}")
    if split:
        product = f"{cost:g} x {law.columns['size']} x {law.columns['data']}"
        print(f"\nBest split of {product} = {budget:g}:\n{_describe(split, law)}")
    if forecasts and isinstance(law, LineFit):
        print("\nThe 95% intervals are for one run, and allow for noise and for the law's misfit.")
    elif forecasts or split:
        print("\nThe 95% intervals assume the law's form. They leave out any bias that the held-out runs show.")
    for warning in warnings:
        print(f"Warning: {warning}")
    if plot:
        print(f"Plot: {plot}")


def read_target(option: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(":", 1)]
    except ValueError:
        raise InputError(f'{option} takes SIZE or SIZE:DATA, such as 7e9 or 7e9:1e12, got "{text}".') from None


def _print_law(law: "ScalingLaw", line_formula: str | None) -> None:
    size, data, loss = law.columns.values()
    if line_formula:
        print(line_formula)
        print(f"Fitted to {law.runs} runs, and true only along their line: mean error {law.mean_error:.2%}.\n")
    else:
        print(f"{loss} = {law.E:.4g} + {law.A:.4g} / {size}^{law.alpha:.4f} + {law.B:.4g} / {data}^{law.beta:.4f}")
        print(f"Fitted to {law.runs} runs: objective {law.objective:.6g}, mean error {law.mean_error:.2%}.\n")
    rows = [
        [name, f"{getattr(law, name):.4g}", f"{low:.4g} to {high:.4g}"] for name, (low, high) in law.intervals.items()
    ]
    print_table(["", "fit", "95% interval"], rows)
    if not law.held_out_by:
        return
    print(f"\nHeld out: {_HELD_OUT_HOW[law.held_out_by]}.")
    rows = [
        [f"{run.size:.4g}", f"{run.data:.4g}", f"{run.loss:.4g}", f"{run.predicted:.4g}", _miss(run.error)]
        for run in law.held_out[-_HELD_OUT_SHOWN:]
    ]
    print_table([size, data, loss, "predicted", "error"], rows)
    if law.held_out_by == "target":
        return
    errors = [run.error for run in law.held_out]
    listed = f" (the last {len(rows)} are listed)" if len(rows) < len(errors) else ""
    mean = sum(map(abs, errors)) / len(errors)
    worst = max(errors, key=abs)
    print(f"Over {len(errors)} held out{listed}, the mean error is {mean:.1%} and the worst {_miss(worst)}.")
    if len(errors) > 1 and min(errors) * max(errors) > 0 and mean >= 0.001:
        print(f"All are too {'low' if worst < 0 else 'high'}: expect the same of forecasts for larger models.")


def _miss(error: float) -> str:
    return f"{abs(error):.1%} too {'low' if error < 0 else 'high'}"


def _undetermined(forecast: "Forecast") -> list[str]:
    """Those of size and data whose figure means nothing, as when an exponent is near 0."""
    roles: list[str] = []
    for role in ("size", "data"):
        if role in forecast.intervals:
            figures = [getattr(forecast, role), *forecast.intervals[role]]
            if not all(figure < min(_WIDEST_INTERVAL * min(figures), _LARGEST_FORECAST) for figure in figures):
                roles.append(role)
    return roles


def _describe(forecast: "Forecast", law: "ScalingLaw") -> str:
    lines = []
    for role, name in law.columns.items():
        if role in _undetermined(forecast):
            lines.append(f"  {name}: not determined by these runs")
            continue
        interval = " ({:.4g} to {:.4g})".format(*forecast.intervals[role]) if role in forecast.intervals else ""
        lines.append(f"  {name} {getattr(forecast, role):.4g}{interval}")
    return "\n".join(lines)
