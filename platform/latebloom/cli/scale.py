"""`latebloom scale`: throughput by worker count, and scaling laws."""

import json
import math
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latebloom.cli.options import Address, Dir, Json, Overrides, SweepFile
from latebloom.errors import InputError, Interrupted, SearchError, SettingError

if TYPE_CHECKING:
    from latebloom.config.sweep import Sweep
    from latebloom.scaling.law import Forecast, ScalingLaw

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Measure how training scales.")

_HELD_OUT_SHOWN = 12


@app.command()
def fit(
    table: Annotated[
        str, typer.Argument(help="A CSV or Parquet file with a row per run, or a sweep's name or folder.")
    ],
    size: Annotated[str | None, typer.Option(metavar="COL", help="Model size. For a sweep: parameters.")] = None,
    data: Annotated[str | None, typer.Option(metavar="COL", help="Data trained on. For a sweep: samples.")] = None,
    loss: Annotated[str | None, typer.Option(metavar="COL", help="The loss. For a sweep: best_value.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="CONDITION", help="Keep rows such as 'params<1e9'. Repeatable.")
    ] = None,
    forecast: Annotated[
        list[str] | None, typer.Option(metavar="SIZE[:DATA]", help="Forecast the loss, as for 7e9:1e12. Repeatable.")
    ] = None,
    budget: Annotated[float | None, typer.Option(help="Split this much compute between size and data.")] = None,
    cost: Annotated[float, typer.Option(help="Compute for one unit of size on one unit of data.")] = 6,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the fit in a .png, .svg or .pdf.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="A CSV's decimal mark, if it is unclear.")] = None,
    dir: Dir = "runs",
    as_json: Json = False,
) -> None:
    """Fit L = E + A/size^alpha + B/data^beta, and test it on the largest runs."""
    from latebloom.scaling.law import fit_scaling_law

    targets = [_target(text) for text in forecast or ()]
    law = fit_scaling_law(table, size, data, loss, where=where or (), dir=dir, decimal=decimal)
    forecasts = [law.forecast(*target) for target in targets]
    split = None if budget is None else law.best_split(budget, cost)
    if plot:
        law.plot(plot)
    if as_json:
        best_split = split and {"budget": budget, "cost": cost, **asdict(split)}
        _print_json({**law.as_dict(), "forecasts": [asdict(one) for one in forecasts], "best_split": best_split})
        return
    _print_law(law)
    for one in forecasts:
        best = ", on the data that suits its size best" * ("data" in one.intervals)
        print(f"\nForecast{best}:\n{_describe(one, law)}")
    if split:
        product = f"{cost:g} x {law.columns['size']} x {law.columns['data']}"
        print(f"\nBest split of {product} = {budget:g}:\n{_describe(split, law)}")
    if forecasts or split:
        print("\nThe 95% intervals assume the law's form. They leave out any bias that the held-out runs show.")
    for warning in law.warnings:
        print(f"Warning: {warning}")
    if plot:
        print(f"Plot: {plot}")


def _target(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(":", 1)]
    except ValueError:
        raise InputError(f'--forecast takes SIZE or SIZE:DATA, such as 7e9 or 7e9:1e12, got "{text}".') from None


def _print_json(result: dict[str, Any]) -> None:
    # An interval can be unbounded, and JSON has no infinity.
    print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=1))


def _print_table(headings: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in (headings, *rows):
        print("  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))


def _print_law(law: "ScalingLaw") -> None:
    size, data, loss = law.columns.values()
    print(f"{loss} = {law.E:.4g} + {law.A:.4g} / {size}^{law.alpha:.4f} + {law.B:.4g} / {data}^{law.beta:.4f}")
    print(f"Fitted to {law.runs} runs: objective {law.objective:.6g}, mean error {law.mean_error:.2%}.\n")
    rows = [
        [name, f"{getattr(law, name):.4g}", f"{low:.4g} to {high:.4g}"] for name, (low, high) in law.intervals.items()
    ]
    _print_table(["", "fit", "95% interval"], rows)
    if not law.held_out:
        return
    how = "that --where left out" if law.held_out_by == "where" else "predicted by a second fit without them"
    print(f"\nHeld out: the largest runs, {how}.")
    rows = [
        [f"{run.size:.4g}", f"{run.data:.4g}", f"{run.loss:.4g}", f"{run.predicted:.4g}", _miss(run.error)]
        for run in law.held_out[-_HELD_OUT_SHOWN:]
    ]
    _print_table([size, data, loss, "predicted", "error"], rows)
    errors = [run.error for run in law.held_out]
    listed = f" (the last {len(rows)} are listed)" * (len(rows) < len(errors))
    mean, worst = sum(map(abs, errors)) / len(errors), max(errors, key=abs)
    print(f"Over {len(errors)} held out{listed}, the mean error is {mean:.1%} and the worst {_miss(worst)}.")
    if len(errors) > 1 and min(errors) * max(errors) > 0 and mean >= 0.001:
        print(f"All are too {'low' if worst < 0 else 'high'}: expect the same of forecasts for larger models.")


def _miss(error: float) -> str:
    return f"{abs(error):.1%} too {'low' if error < 0 else 'high'}"


def _describe(forecast: "Forecast", law: "ScalingLaw") -> str:
    lines = []
    for role, name in law.columns.items():
        interval = " ({:.4g} to {:.4g})".format(*forecast.intervals[role]) if role in forecast.intervals else ""
        lines.append(f"  {name} {getattr(forecast, role):.4g}{interval}")
    return "\n".join(lines)


@app.command()
def workers(
    sweep: SweepFile,
    overrides: Overrides = None,
    max_workers: Annotated[int | None, typer.Option(help="Default: as many as the running nodes hold.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to time each worker count, after warming up.")] = 10,
    address: Address = None,
    dir: Annotated[str, typer.Option("--dir", help="The results folder, which is not sent to a cluster.")] = "runs",
    as_json: Json = False,
) -> None:
    """Time the middle configuration on 1, 2, 4, ... workers, and advise how many to give a trial."""
    from latebloom.config.sweep_file import read_sweep

    if max_workers is not None and max_workers < 1:
        raise InputError(f"--max-workers must be at least 1, got {max_workers}.")
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be above 0, got {seconds:g}. Try 10.")
    read = read_sweep(sweep, overrides or ())
    if 0 < read.resources.gpus < 1:
        raise InputError("the workers of one trial cannot share a GPU. Add the override resources.gpus=1.")
    try:
        with redirect_stdout(sys.stderr):  # Ray relays whatever the workers print.
            room, measured, failed = _measure(read, max_workers, seconds, address, dir)
    except SettingError as error:
        raise read.located(error) from None
    except Interrupted as stop:
        raise typer.Exit(128 + stop.signal) from None

    from latebloom.scaling.workers import advise
    from latebloom.search.planner import trial_limit

    trials = trial_limit(read)
    rates = {count: found["samples_per_second"] for count, found in measured.items()}
    advice = advise(rates, room, trials, read.search.concurrency)
    rows = [asdict(layout) | measured[layout.workers] for layout in advice.layouts]
    if as_json:
        choice = {"for_search": advice.for_search, "for_one_trial": advice.for_one_trial, "advice": advice.text}
        _print_json(
            {"sweep": read.name, "capacity": room, "trials": trials, "measured": rows, **choice, "failed": failed}
        )
        return
    print(f"{read.name}: up to {trials:,} trials, on a cluster with room for {room:,} worker{'s' * (room > 1)}.")
    cells = {
        "workers": "{workers}",
        "samples/s": "{samples_per_second:,.1f}",
        "range": "{slowest:,.1f} to {fastest:,.1f}",
        "speed-up": "{speedup:.2f}",
        "efficiency": "{efficiency:.0%}",
        "start-up": "{startup_seconds:.0f} s",
        "trials at once": "{trials_at_once}",
        "search time": "{search_time:.0%}",
    }
    _print_table(list(cells), [[cell.format_map(row) for cell in cells.values()] for row in rows])
    print(advice.text)
    if any(row["fastest"] > 1.5 * row["slowest"] for row in rows):
        print("Warning: the timings vary widely. Repeat on an idle cluster, or with more --seconds.")
    for count, problem in failed.items():
        print(f"Warning: no figure for resources.workers={count}: {problem}")


def _measure(
    sweep: "Sweep", max_workers: int | None, seconds: float, address: str | None, dir: str
) -> tuple[int, dict[int, dict[str, float]], dict[int, str]]:
    """The workers that the cluster holds, the figures by worker count, and why any count has none."""
    from latebloom.scaling.workers import worker_counts
    from latebloom.search.signals import Signals
    from latebloom.storage.store import Store
    from latebloom.worker.task_loading import locate_task
    from latebloom.worker.task_validation import validate_task

    reference = locate_task(sweep.task, sweep.task_args, sweep._folder)
    validate_task(reference, [sweep.configuration(sweep.space.middle())["params"]])
    from latebloom.backends.ray.connection import connect
    from latebloom.backends.ray.throughput import OutOfMemory, capacity, measure

    measured, failed = {}, {}
    with connect(address, reference, Store(dir)) as found, Signals():
        now, possible = capacity(sweep.resources)
        if not (most := min(max_workers, possible) if max_workers else now):
            raise InputError("no running node holds a worker. Give --max-workers to let the autoscaler add nodes.")
        for count in worker_counts(most):
            print(f"Timing {count} worker{'s' * (count > 1)}...", flush=True)
            try:
                measured[count] = asdict(measure(sweep, found, count, seconds))
            except OutOfMemory as error:
                failed[count] = str(error)
            except SearchError as error:
                failed[count] = str(error)
                break
    if not measured:
        raise SearchError(failed[max(failed)])
    return max(now, most), measured, failed
