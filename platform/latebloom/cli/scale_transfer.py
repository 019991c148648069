"""`latebloom scale transfer`: predict the best settings of a large run from searches at smaller sizes."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from latebloom.cli.options import Dir, Json
from latebloom.cli.printing import print_json, print_table
from latebloom.cli.scale_fit import Data, Decimal, Size, Table, Where, read_target
from latebloom.errors import InputError

if TYPE_CHECKING:
    from latebloom.scaling.bounded_law import BoundedLaw
    from latebloom.scaling.transfer_results import HeldOut, Optimum, Prediction

_LISTS = ("--param", "--to")
_FLAGS = ("--json", "--help")  # the options that take no value
_CELLS_SHOWN = 30


class SeveralValues(TyperCommand):
    """Takes `--param lr batch_size` for `--param lr --param batch_size`, once the table has been named."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        option = ""
        awaits_value = has_table = False
        for word in args:
            if awaits_value:
                awaits_value = False
            elif word.startswith("--"):
                option = word.partition("=")[0]
                awaits_value = "=" not in word and word not in _FLAGS
            elif not has_table:
                has_table = True
                option = ""
            elif option in _LISTS:
                words.append(option)
            words.append(word)
        return super().parse_args(ctx, words)


def transfer(
    table: Table,
    size: Size = None,
    data: Data = None,
    loss: Annotated[str | None, typer.Option(metavar="COL", help="The loss. For a sweep: its metric.")] = None,
    param: Annotated[
        list[str] | None, typer.Option(metavar="COL...", help="What to predict. For a sweep: each searched number.")
    ] = None,
    to: Annotated[
        list[str] | None, typer.Option(metavar="SIZE:DATA...", help="The targets, as 7e9:1e12. For a ladder: its own.")
    ] = None,
    mode: Annotated[str | None, typer.Option(metavar="min|max", help="Whether less or more loss is better.")] = None,
    where: Where = None,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the fit in a .png, .svg or .pdf.")] = None,
    decimal: Decimal = None,
    dir: Dir = "runs",
    as_json: Json = False,
) -> None:
    """Fit how the best settings move with size and data, and predict them for a larger run."""
    from latebloom.scaling.transfer_table import fit_transfer_law

    given = [read_target("--to", text) for text in to or ()]
    law = fit_transfer_law(table, size, data, loss, param or (), where=where or (), dir=dir, decimal=decimal, mode=mode)
    targets = [_whole_target(law, target) for target in given]
    if not targets and law.target:
        targets = [law.target]
    predictions = [law.predict(*target) for target in targets]
    warnings = list(dict.fromkeys([*law.warnings, *(text for each in predictions for text in each.warnings)]))
    if plot:
        law.plot(plot, predictions)
    if as_json:
        print_json({"predictions": [asdict(each) for each in predictions], **law.as_dict(), "warnings": warnings})
        return
    _print_laws(law)
    _print_cells(law)
    if law.held_out:
        _print_held_out(law.held_out, law.runs.columns)
    for prediction in predictions:
        _print_prediction(prediction, law.runs.columns)
    if not predictions:
        print(f"\nFor a prediction, give the large run's {' and '.join(law.runs.columns[:2])} as --to SIZE:DATA.")
    if warnings:
        print()
    for warning in warnings:
        print(f"Warning: {warning}")
    if plot:
        print(f"Plot: {plot}")


def _whole_target(law: "BoundedLaw", target: Sequence[float]) -> tuple[float, float]:
    if len(target) == 2:
        return target[0], target[1]
    amounts = {cell.data for cell in law.cells}
    if len(amounts) > 1:
        raise InputError(
            f"--to {target[0]:g} lacks the amount of data, which varies in these runs. "
            f"Give both, as in --to {target[0]:g}:{max(amounts):g}."
        )
    return target[0], amounts.pop()


def _print_laws(law: "BoundedLaw") -> None:
    size, data, loss = law.runs.columns
    runs = sum(cell.runs for cell in law.cells)
    aim = "highest" if law.runs.is_maximised else "lowest"
    print(f"The settings with the {aim} {loss}, from {runs:,} runs in {len(law.cells)} cells of {size} and {data}:")
    for name, found in law.laws.items():
        if found.formula is None:
            print(f"  {name}: no law, because {found.withheld}")
            continue
        exponents = [
            f"{each.low:.3g} to {each.high:.3g} for {column}"
            for column, each in ((size, found.size_exponent), (data, found.data_exponent))
            if each
        ]
        print(f"  {found.formula}")
        print(f"    95% intervals of the {'slopes' if found.is_linear else 'exponents'}: {', '.join(exponents)}")


def _print_cells(law: "BoundedLaw") -> None:
    size, data, loss = law.runs.columns
    cells = law.cells[-_CELLS_SHOWN:]
    listed = f" (the largest {len(cells)} are listed)" if len(cells) < len(law.cells) else ""
    print(f'\nEach cell\'s optimum, with its 95% interval{listed}. "poor" counts runs that diverged or were stopped.')
    rows = [
        [f"{cell.size:.4g}", f"{cell.data:.4g}", str(cell.runs), str(cell.failed), f"{cell.best_loss:.5g}"]
        + [_describe_optimum(optimum) for optimum in cell.params.values()]
        for cell in cells
    ]
    print_table([size, data, "runs", "poor", f"best {loss}", *law.laws], rows)


def _describe_optimum(optimum: "Optimum") -> str:
    if optimum.low is not None and optimum.high is not None:
        return f"{optimum.value:.3g} ({optimum.low:.3g} to {optimum.high:.3g})"
    if optimum.edge:
        return f"{optimum.value:.3g} or {'less' if optimum.edge == 'low' else 'more'}"
    return f"{optimum.value:.3g}"


def _print_held_out(held_out: "HeldOut", columns: Sequence[str]) -> None:
    size, data, loss = columns
    how = "that --where left out" if held_out.is_given else "predicted by a second fit without them"
    print(f"\nHeld out: the largest cells, {how}. The baseline reuses the nearest smaller cell's best run.")
    print(f"A gap is how much worse than the cell's best {loss} the run nearest to those settings is.")
    names = list(held_out.cells[0].best)
    rows = []
    for cell in held_out.cells[-_CELLS_SHOWN:]:
        predicted = [cell.params[name].value for name in names]
        rows += [
            [f"{cell.size:.4g}", f"{cell.data:.4g}", "best run", *(f"{cell.best[name]:.3g}" for name in names), ""],
            ["", "", "law", *("withheld" if each is None else f"{each:.3g}" for each in predicted), _gap(cell.gap)],
            ["", "", "baseline", *(f"{cell.baseline[name]:.3g}" for name in names), _gap(cell.baseline_gap)],
        ]
    print_table([size, data, "", *names, "gap"], rows)
    verdict = " The baseline wins." if held_out.baseline_wins else ""
    print(f"Mean gap: {_gap(held_out.gap)} for the law, and {_gap(held_out.baseline_gap)} for the baseline.{verdict}")


def _gap(gap: float | None) -> str:
    return "a poor run" if gap is None else f"{gap:.3%}"


def _print_prediction(prediction: "Prediction", columns: Sequence[str]) -> None:
    print(f"\nPredicted for {columns[0]} {prediction.size:.4g} and {columns[1]} {prediction.data:.4g}:")
    for name, estimate in prediction.params.items():
        nearest = f"The nearest cell's best is {estimate.nearest:.4g}."
        if estimate.value is None:
            print(f"  {name}: withheld, because {estimate.withheld} {nearest}")
        else:
            print(f"  {name} {estimate.value:.4g} (95% interval {estimate.low:.4g} to {estimate.high:.4g}). {nearest}")
