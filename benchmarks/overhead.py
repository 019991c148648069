"""Times whole searches, ours and the peers', interleaved on two cores, and prints ratios with their spread.

python benchmarks/overhead.py [short] [group] [promote] [many] [unstacked] [stacked] [small] [fit] [grokking]
python benchmarks/overhead.py [short] [group] [one] [sync] --against PYTHON    # against that interpreter's latebloom
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

HERE = Path(__file__).absolute().parent
LATEBLOOM = [sys.executable, "-m", "latebloom"]
EPOCHS = 32
TIMEOUT_SECONDS = 1800
AGAINST = ("short", "group", "one", "sync")
SMALL_NETWORK = "16-32-32-32-2"
STACK = 128  # as `latebloom check` recommends for both networks
PEER_TRIALS = 64  # against a stack. A peer takes as long for each further trial, so its time is scaled up.


@dataclass
class Timing:
    trials: int
    seconds: float  # the whole command
    epochs: list[tuple[int, float, float]]  # process, start, end
    driver_bytes: int

    @property
    def per_trial(self) -> float:
        return self.seconds / self.trials

    @property
    def span(self) -> float:
        """From the first result to the last."""
        return max(end for *_, end in self.epochs) - min(end for *_, end in self.epochs)

    def scaled_to(self, trials: int) -> tuple[float, float]:
        """The whole command's seconds and the span, had it run that many trials."""
        span = self.span * trials / self.trials
        return self.seconds - self.span + span, span

    @property
    def inside(self) -> float:
        """The share of two workers' time that is spent in epochs, from when both have started."""
        start = max(min(b for p, b, _ in self.epochs if p == pid) for pid in {pid for pid, *_ in self.epochs})
        busy = sum(end - max(begun, start) for _, begun, end in self.epochs if end > start)
        return busy / (2 * (max(end for *_, end in self.epochs) - start))

    @property
    def longest_rest(self) -> float:
        """The longest that any worker went between two epochs."""
        by_process = sorted(self.epochs)
        return max(after[1] - before[2] for before, after in itertools.pairwise(by_process) if before[0] == after[0])


def timed(command: list[str], trials: int, folder: Path) -> Timing:
    log = folder / "epochs.log"
    log.write_text("")
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1"}
    environment = {**os.environ, **quiet, "BENCHMARK_LOG": str(log), "PYTHONPATH": str(HERE)}
    with (folder / "output.log").open("w") as output:
        begun, peak = time.monotonic(), 0
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        while process.poll() is None and time.monotonic() - begun < TIMEOUT_SECONDS:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
    seconds = time.monotonic() - begun
    if process.poll() != 0:
        with suppress(psutil.Error):
            process.kill()
        sys.exit(f"{' '.join(command)} failed:\n{(folder / 'output.log').read_text()[-3000:]}")
    rows = [line.split() for line in log.read_text().splitlines()]
    return Timing(trials, seconds, [(int(pid), float(start), float(end)) for pid, start, end in rows], peak)


def ours(
    folder: Path,
    trials: int,
    scheduler: str = "none",
    workers: int = 1,
    tiny: bool = False,
    python: str = sys.executable,
    stack: int = 1,
) -> Timing:
    sweep = {
        "name": "ours",
        "task": f"{HERE}/workload.py:Classify",
        "task_args": {"samples": 80} if tiny else {},
        "params": {"lr": {"loguniform": [1e-4, 1e-1]}, "weight_decay": {"loguniform": [1e-4, 1]}, "batch_size": 16},
        "loop": {"epochs": 1 if tiny else EPOCHS},
        "search": {"trials": trials, "scheduler": scheduler, "concurrency": 2 // workers},
        "resources": {"workers": workers},
    }
    if stack > 1:
        sweep["search"]["stack"] = stack
        sweep["task_args"] = {"noting": False}  # A callback has each trial look at its model again after every epoch.
    if os.environ.get("BENCHMARK_NETWORK") == SMALL_NETWORK:
        sweep["params"]["batch_size"] = 32
    (folder / "sweep.yaml").write_text(json.dumps(sweep))
    timing = timed([python, "-m", "latebloom", "run", "sweep.yaml"], trials, folder)
    if stack > 1:
        lines = (line for file in folder.glob("runs/ours/record/*.jsonl") for line in file.read_text().splitlines())
        events = (json.loads(line) for line in lines if '"evaluated"' in line)
        timing.epochs = [(0, event["time"], event["time"]) for event in events if event["kind"] == "evaluated"]
        print(*(f"  {line}" for line in (folder / "output.log").read_text().splitlines() if "stack" in line), sep="\n")
    return timing


def peer(folder: Path, name: str, trials: int, workers: int = 1) -> Timing:
    return timed([sys.executable, str(HERE / "peers.py"), name, str(trials), str(EPOCHS), str(workers)], trials, folder)


def interleaved(repeats: int, contenders: dict[str, Callable[[Path], Timing]]) -> list[dict[str, Timing]]:
    rounds = []
    for repeat in range(repeats):
        timings = {}
        for name in reversed(contenders) if repeat % 2 else contenders:
            with tempfile.TemporaryDirectory(prefix="bench-") as folder:
                timings[name] = took = contenders[name](Path(folder))
            print(
                f"  {name}: {took.trials} trials in {took.seconds:.1f} s, {took.span:.1f} s first to last", flush=True
            )
        rounds.append(timings)
    return rounds


def show(what: str, values: Iterable[float]) -> None:
    values = list(values)
    print(f"{what}: {statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})", flush=True)


def short(repeats: int) -> None:
    rounds = interleaved(
        repeats,
        {
            "bare": lambda folder: peer(folder, "bare", 32),
            "ours": lambda folder: ours(folder, 32),
            "optuna": lambda folder: peer(folder, "optuna", 32),
            "reused": lambda folder: peer(folder, "reused", 32),
            "trainer": lambda folder: peer(folder, "trainer", 4),
        },
    )
    show("Bare epoch, ms", (statistics.fmean(e - b for _, b, e in r["bare"].epochs) * 1000 for r in rounds))
    for name in ("trainer", "reused", "optuna"):
        show(f"Times faster per trial than {name}", (r[name].per_trial / r["ours"].per_trial for r in rounds))
    show("First result to last, over the bare loop's", (r["ours"].span / r["bare"].span for r in rounds))
    show("First result to last, times faster than optuna", (r["optuna"].span / r["ours"].span for r in rounds))


def unstacked(repeats: int) -> None:
    rounds = interleaved(repeats, {"bare": lambda f: peer(f, "bare", 128), "ours": lambda f: ours(f, 128)})
    show("128 trials, whole command, over the bare loop's", (r["ours"].seconds / r["bare"].seconds for r in rounds))
    show("The same, first result to last", (r["ours"].span / r["bare"].span for r in rounds))


def stacked(repeats: int) -> None:
    contenders = {
        "bare": lambda folder: peer(folder, "bare", PEER_TRIALS),
        "ours": lambda folder: ours(folder, 256, stack=STACK),
        "optuna": lambda folder: peer(folder, "optuna", PEER_TRIALS),
    }
    rounds = interleaved(repeats, contenders)
    spans = (r["bare"].scaled_to(256)[1] / r["ours"].span for r in rounds)
    show(f"256 trials in stacks of {STACK}, first result to last, times faster than the bare loop", spans)
    wholes = (r["optuna"].scaled_to(256)[0] / r["ours"].seconds for r in rounds)
    show("The same, whole command, times faster than Optuna", wholes)


def small(repeats: int) -> None:
    contenders = {"bare": lambda f: peer(f, "bare", PEER_TRIALS), "ours": lambda f: ours(f, 1024, stack=STACK)}
    with mock.patch.dict(os.environ, BENCHMARK_NETWORK=SMALL_NETWORK):
        rounds = interleaved(repeats, contenders)
    spans = (r["bare"].scaled_to(1024)[1] / r["ours"].span for r in rounds)
    show(f"1,024 trials of {SMALL_NETWORK} in stacks of {STACK}, first result to last, times faster than bare", spans)


def group(repeats: int) -> None:
    contenders = {"ours": lambda f: ours(f, 8, workers=2), "trainer": lambda f: peer(f, "trainer", 2, workers=2)}
    rounds = interleaved(repeats, contenders)
    show("Two workers: times faster per trial", (r["trainer"].per_trial / r["ours"].per_trial for r in rounds))
    show("Two workers: longest wait between trials, s", (r["ours"].longest_rest for r in rounds))


def promote(repeats: int) -> None:
    rounds = interleaved(repeats, {"ours": lambda folder: ours(folder, 200, "promote")})
    show("Promote: share of time inside the loop", (r["ours"].inside for r in rounds))
    show("Promote: longest rest of either worker, s", (r["ours"].longest_rest for r in rounds))


def many(repeats: int) -> None:
    afterwards: list[tuple[float, float]] = []

    def large(folder: Path) -> Timing:
        whole = ours(folder, 2000, tiny=True)
        afterwards.append(
            (timed([*LATEBLOOM, "status", "ours"], 1, folder).seconds, ours(folder, 2001, tiny=True).seconds)
        )
        return whole

    rounds = interleaved(repeats, {"200": lambda folder: ours(folder, 200, tiny=True), "2000": large})
    show("2,000 over 200 trials: time per trial", (r["2000"].per_trial / r["200"].per_trial for r in rounds))
    show("The same, first result to last", (r["2000"].span / r["200"].span / 10 for r in rounds))
    show("Driver's peak memory, GB", (r["2000"].driver_bytes / 1e9 for r in rounds))
    show("status, s", (status for status, _ in afterwards))
    show("Resuming for one more trial, whole command, s", (resume for _, resume in afterwards))


def against(python: str, parts: list[str], repeats: int) -> None:
    """This checkout's times over those of another latebloom, such as the last release."""
    searches = {
        "short": partial(ours, trials=32),
        "group": partial(ours, trials=8, workers=2),
        "one": partial(ours, trials=1, tiny=True),
    }
    for name in parts or AGAINST:
        print(f"== {name}", flush=True)
        if name == "sync":
            command = [sys.executable, HERE / "sync.py", "--against", python, "--repeats", str(repeats)]
            subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS)
            continue
        rounds = interleaved(repeats, {"this": searches[name], "other": partial(searches[name], python=python)})
        show("Whole command, this over the other", (r["this"].seconds / r["other"].seconds for r in rounds))
        if name != "one":
            show("First result to last", (r["this"].span / r["other"].span for r in rounds))
        show("Driver's peak memory", (r["this"].driver_bytes / r["other"].driver_bytes for r in rounds))


def script(name: str) -> Callable[[int], object]:
    return lambda repeats: subprocess.run([sys.executable, HERE / name], check=True, timeout=TIMEOUT_SECONDS)


def main() -> None:
    parts = {part.__name__: part for part in (short, group, promote, many, unstacked, stacked, small)}
    parts |= {"fit": script("fit_overhead.py"), "grokking": script("grokking_step.py")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", metavar="PYTHON", help="compare with the latebloom that this Python imports")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(AGAINST if arguments.against else parts):
        parser.error(f"no part is called {', '.join(unknown)}")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if arguments.against:
        against(arguments.against, arguments.parts, arguments.repeats)
        return
    for name in arguments.parts or parts:
        print(f"== {name}", flush=True)
        parts[name](arguments.repeats)


if __name__ == "__main__":
    main()
