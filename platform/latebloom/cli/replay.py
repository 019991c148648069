"""`latebloom replay`: compare schedulers on recorded curves."""

import json
import math
from functools import partial
from statistics import fmean
from typing import Annotated, Any

import typer


def replay(
    table: Annotated[str, typer.Argument(help="A Parquet table of curves, or a sweep's metrics.parquet or folder.")],
    metric: Annotated[str, typer.Option(help="The column to optimise, such as val_loss or val/loss.")],
    mode: Annotated[str, typer.Option(help="min or max.")],
    scheduler: Annotated[str, typer.Option(help="promote, asha, median or none.")] = "promote",
    budget: Annotated[float, typer.Option(help="What to spend, counted in whole trials.")] = 20,
    workers: Annotated[int, typer.Option(help="Trials that train at once.")] = 1,
    repeats: Annotated[int, typer.Option(help="Searches to average over.")] = 100,
    sampler: Annotated[str, typer.Option(help="random, sobol or tpe.")] = "random",
    train_metric: Annotated[
        str | None,
        typer.Option(help="The metric on the training split, or none. Default: its full_train or train twin."),
    ] = None,
    grace: Annotated[int | None, typer.Option(help="No trial is paused or pruned before this epoch.")] = None,
    factor: Annotated[float | None, typer.Option(help="The ratio between one rung's epoch and the last.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the order of configurations.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    cost: Annotated[str, typer.Option(help="What the budget pays for: epochs, or the table's seconds.")] = "epochs",
    ignore_cost: Annotated[
        bool, typer.Option("--ignore-cost", help="With --cost seconds, hide the seconds from the scheduler.")
    ] = False,
) -> None:
    """Replay a scheduler on recorded curves, and measure how far it ends from the best of them."""
    from latebloom.errors import InputError, nearest
    from latebloom.replay import simulation as replays
    from latebloom.replay.curves import read_curves
    from latebloom.samplers.registry import SAMPLERS, make_sampler
    from latebloom.schedulers.registry import make_scheduler

    for name, value, least in (("workers", workers, 1), ("repeats", repeats, 1), ("seed", seed, 0)):
        if value < least:
            raise InputError(f"--{name} must be at least {least}, got {value}.")
    if sampler not in (samplers := [name for name in SAMPLERS if name != "grid"]):
        raise InputError(f'replay has no sampler "{sampler}". {nearest(sampler, samplers)}')
    if cost not in ("epochs", "seconds"):
        raise InputError(f'--cost must be "epochs" or "seconds", got "{cost}".')
    if ignore_cost and cost != "seconds":
        raise InputError("--ignore-cost hides the seconds that the budget pays for, so it needs --cost seconds.")
    curves = read_curves(table, metric, mode, train_metric, with_seconds=cost == "seconds")
    first = max(curve.epochs[0] for curve in curves.curves)
    if not math.isfinite(budget) or round(budget * curves.horizon) < first:
        raise InputError(
            f"--budget counts whole trials of {curves.horizon} epochs and must pay for an evaluation, "
            f"got {budget:g}. Try 5 or 20."
        )
    result = replays.replay(
        curves,
        partial(make_scheduler, scheduler, grace=grace, factor=factor),
        budget,
        workers,
        repeats,
        None if sampler == "random" else partial(make_sampler, sampler),
        seed,
        shows_seconds=not ignore_cost,
    )
    count = len(curves.curves)
    warnings = []
    if curves.cut_short:
        warnings.append(
            f"{curves.cut_short} of {count} curves were cut short of epoch {curves.horizon}. Each ends where its "
            "record does, so a late bloomer among them cannot show, and whatever stopped them looks right."
        )
    summary: dict[str, Any] = {
        "regret": result.regret,
        "standard_error": result.standard_error,
        "table": table,
        "metric": metric,
        "mode": mode,
        "train_metric": curves.train_metric,
        "scheduler": scheduler,
        "sampler": sampler,
        "budget": budget,
        "cost": cost,
        "ignore_cost": ignore_cost,
        "workers": workers,
        "repeats": repeats,
        "seed": seed,
        "configurations": count,
        "horizon": curves.horizon,
        "cut_short": curves.cut_short,
        "diverged": sum(curve.diverged for curve in curves.curves),
        "table_best": min(curve.best for curve in curves.curves) * (1 if mode == "min" else -1),
        "mean_trials": fmean(outcome.trials for outcome in result.outcomes),
        "mean_finished": fmean(outcome.finished for outcome in result.outcomes),
        "mean_epochs": fmean(outcome.epochs for outcome in result.outcomes),
        "warnings": warnings,
    }
    if unit := curves.epoch_seconds:
        summary["budget_seconds"] = round(budget * curves.horizon) * unit
        summary["mean_seconds"] = summary.pop("mean_epochs") * unit
    typer.echo(json.dumps(summary, indent=2) if as_json else _describe(summary))


def _describe(summary: dict[str, Any]) -> str:
    error = "" if summary["standard_error"] is None else f" (standard error {summary['standard_error']:.3f})"
    spent = "{mean_epochs:.0f} epochs"
    if summary["cost"] == "seconds":
        spent = "{mean_seconds:,.1f} of {budget_seconds:,.1f} seconds"
    lines = [
        "regret {regret:.3f}" + error + ": 0 is the table's best, 1 its median configuration",
        "search:  {scheduler}, {sampler} sampler, budget {budget:g}, workers {workers}, repeats {repeats}",
        "table:   {configurations} configurations of {horizon} epochs, {diverged} diverged; "
        "best {metric} {table_best:.4g}; training metric {train_metric}",
        "average: {mean_trials:.1f} trials started, {mean_finished:.1f} finished, " + spent + " spent",
    ]
    text = "\n".join(lines).format_map(summary | {"train_metric": summary["train_metric"] or "none"})
    return "\n".join([text, *(f"warning: {warning}" for warning in summary["warnings"])])
