"""`latebloom scale coords`: muP's coordinate check."""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latebloom.cli.options import Json, Overrides, SweepFile, Verbose
from latebloom.cli.printing import print_json
from latebloom.errors import InputError, SettingError

if TYPE_CHECKING:
    from latebloom.scaling.coord_verdict import Layer, Verdict

_MOST_STEPS = 1000
_MOST_SEEDS = 100


def coords(
    sweep: SweepFile,
    overrides: Overrides = None,
    standard: Annotated[bool, typer.Option("--standard", help="Leave muP out, for comparison.")] = False,
    widths: Annotated[str | None, typer.Option(help="Such as 64,128,256. Default: 1 to 16 times the base.")] = None,
    steps: Annotated[int, typer.Option(help="Training steps at each width.")] = 4,
    seeds: Annotated[int | None, typer.Option(help="Models at each width. Default: 3, more if it is close.")] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="A .png, .svg or .pdf. Default: NAME-coords.png.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check muP: no layer's output, or its change in training, may grow or vanish with width. Exits 1 if one does."""
    from latebloom.config.sweep_file import read_sweep

    for flag, value, most in (("--steps", steps, _MOST_STEPS), ("--seeds", seeds, _MOST_SEEDS)):
        if value is not None and not 1 <= value <= most:
            raise InputError(f"{flag} must be from 1 to {most:,}, got {value}.")
    given_widths = None if widths is None else _read_widths(widths)
    read = read_sweep(sweep, overrides or ())
    path = _plot_path(plot) if plot else Path(f"{read.name}-coords{'-standard' if standard else ''}.png")

    from latebloom.scaling.coord_plot import draw
    from latebloom.scaling.coords import check_coordinates
    from latebloom.worker.mlflow_capture import capture_mlflow

    try:
        with redirect_stdout(sys.stderr), capture_mlflow():  # The task may print, and log.
            result = check_coordinates(read, standard, given_widths, steps, seeds, _announce)
    except SettingError as error:
        raise read.located(error) from None
    verdict = result.verdict
    title = f"{read.name} {'without' if standard else 'with'} muP"
    warnings = list(result.warnings)
    plotted: str | None = str(path)
    try:
        draw(path, f"{title}: {_outcome(verdict)}", result.parameter, verdict)
    except InputError as error:  # The verdict is worth having without it.
        warnings.append(f"No plot: {error}")
        plotted = None

    if as_json:
        setup = {"sweep": read.name, "standard": standard, "parameter": result.parameter, "widths": verdict.widths}
        setup |= {"steps": steps, "seeds": result.seeds, "rate_factor": result.rate_factor, "device": result.device}
        layers = [_described(layer) for layer in verdict.layers]
        advice = _advice(verdict, standard)
        found = {"layers": layers, "warnings": warnings, "advice": advice, "plot": plotted}
        print_json({"passed": verdict.passed, **setup, **found})
    else:
        print(f"{title}, at {result.parameter} {', '.join(map(str, verdict.widths))}.")
        print(f"Steps: {steps}, at {result.rate_factor:.2g} times the sweep's rate. Seeds: {result.seeds}.")
        _print_layers(verdict)
        for warning in warnings:
            print(f"Warning: {warning}")
        if plotted:
            print(f"Plot: {plotted}")
        print(_advice(verdict, standard))
    if not verdict.passed:
        raise typer.Exit(1)


def _announce(width: int) -> None:
    if sys.stderr.isatty():
        print(f"Training at width {width}...", file=sys.stderr, flush=True)


def _read_widths(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[1-9][0-9]{0,8}", word) for word in words):
        raise InputError(f'--widths needs whole numbers above 0, got "{text:.80}". Try 64,128,256.')
    return [int(word) for word in words]


def _plot_path(given: str) -> Path:
    """Checked before the work is done."""
    path = Path(given).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"cannot tell the format of the plot {path}. End its name in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"cannot write the plot {path}: there is no folder {path.parent}. Choose another place.")
    return path


def _described(layer: "Layer") -> dict[str, Any]:
    from latebloom.scaling.coord_verdict import KINDS

    trends = {kind: layer.trends.get(kind) for kind in KINDS}
    return {
        "name": layer.name,
        "passed": layer.passed,
        "moved": layer.moved,
        "rescaled": layer.is_rescaled,
        "fault": layer.fault,
        "reason": layer.reason,
        "slopes": {kind: trend and trend.slope for kind, trend in trends.items()},
        "sizes": {kind: trend and trend.values for kind, trend in trends.items()},
        "steps": {kind: trend and trend.reading.step for kind, trend in trends.items()},
    }


def _print_layers(verdict: "Verdict") -> None:
    from latebloom.scaling.coord_verdict import GROWS_ABOVE, KINDS, VANISHES_BELOW

    print(f"Slopes against width on log axes. Above {GROWS_ABOVE:+} grows; a change below {VANISHES_BELOW} vanishes.\n")
    room = max(map(len, ["layer", *(layer.name for layer in verdict.layers)]))
    print(f"        {'layer':{room}}" + "".join(f"{kind:>8}" for kind in KINDS))
    for layer in verdict.layers:
        slopes = [f"{layer.trends[kind].slope:+z.2f}" if kind in layer.trends else "-" for kind in KINDS]
        cells = "".join(f"{slope.replace('+nan', '?'):>8}" for slope in slopes)
        note = layer.reason or ("" if layer.moved else "did not change")
        if layer.is_rescaled:
            note = "with its factor for the width allowed for"
        print(f"  {'pass' if layer.passed else 'FAIL'}  {layer.name:{room}}{cells}  {note}".rstrip())
    print()


def _outcome(verdict: "Verdict") -> str:
    if verdict.failed:
        return f"{len(verdict.failed)} of {len(verdict.layers)} layers fail"
    return f"all {len(verdict.layers)} layers pass" if verdict.passed else "nothing was checked"


def _advice(verdict: "Verdict", standard: bool) -> str:
    if verdict.passed and standard:
        return "Passed without muP: the task seems to scale itself with width. If so, loop.mup would scale it twice."
    if verdict.passed:
        return f"Passed: {_outcome(verdict)}. Tune at a narrow width, and use the same settings at a wide one."
    if not verdict.failed:
        return (
            "Failed: no layer's output changed, so nothing was checked. See that the rate is above 0 and that the "
            "optimizer has the model's weights."
        )
    if standard:
        return f"Failed, as is expected without muP: {_outcome(verdict)}. Run it without --standard to check muP."
    # A fault spreads to the layers after it, but a layer's own update shows where it began.
    first = next((layer for layer in verdict.failed if layer.is_a_cause), verdict.failed[0])
    return f"Failed: {_outcome(verdict)}. Start with {first.name}, where {first.reason}: {_remedy(first)}"


def _remedy(layer: "Layer") -> str:
    from latebloom.scaling.coord_attention import ATTENTION_LOGITS, SOFTMAX_INPUT
    from latebloom.scaling.coord_verdict import MODEL_OUTPUT

    if layer.fault == "diverges":
        return "lower the rate with an override, and if only wide models diverge, look for a factor that grows."
    if layer.fault == "vanishes" and layer.worst and layer.worst.reading.kind != "size":
        return "remove any scaling by width that the task does itself, as loop.mup does it again."
    if layer.name.endswith((f"({ATTENTION_LOGITS})", f"({SOFTMAX_INPUT})")):
        return "scale attention by 1 / head size and not by its root, or keep the head size and add heads."
    if layer.name.startswith(MODEL_OUTPUT):
        return "make the readout an nn.Linear that the model calls, so that loop.mup can scale it."
    return "look for a factor, an initialisation or a rate in the task that depends on the width."
