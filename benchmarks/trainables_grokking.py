"""Train the paper's setting on division mod 97 until it groks, and plot its accuracies.

Usage: python benchmarks/trainables_grokking.py PLOT.png [--seed 0]
"""

import argparse
import time

import torch
from latebloom.trainables.grokking import Grokking
from matplotlib.figure import Figure

import latebloom as lb


class Curves(lb.Callback):
    def __init__(self) -> None:
        self.steps: list[int] = []
        self.accuracy: dict[str, list[float]] = {"full_train": [], "val": []}

    def on_evaluation(self, evaluation: lb.Evaluation) -> None:
        self.steps.append(evaluation.step)
        for split, values in self.accuracy.items():
            values.append(evaluation.metrics[f"{split}/accuracy"])
        print(evaluation.step, *(f"{values[-1]:.4f}" for values in self.accuracy.values()), flush=True)

    def passed(self, split: str) -> int | None:
        return next((step for step, value in zip(self.steps, self.accuracy[split], strict=True) if value > 0.99), None)


def plot(curves: Curves, path: str) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for split, name, colour in (("full_train", "training", "#d55e00"), ("val", "validation", "#0072b2")):
        label = f"{name}: 99% at step {step:,}" if (step := curves.passed(split)) else name
        axes.plot(curves.steps, [100 * value for value in curves.accuracy[split]], colour, label=label)
    axes.set(xscale="log", xlabel="optimizer steps", ylabel="accuracy (%)", title="Division mod 97 from half the table")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    curves, start = Curves(), time.process_time()
    lb.fit(
        Grokking(),
        metric="val/accuracy",
        mode="max",
        epochs=1000,
        steps_per_epoch=10,
        eval_growth=1.05,
        schedule=[{"kind": "linear", "steps": 10}],
        stop={"target": 0.999},
        seed=args.seed,
        callbacks=[curves],
    )
    print(f"99% on training at step {curves.passed('full_train')}, on validation at step {curves.passed('val')}")
    print(f"{curves.steps[-1]} steps in {time.process_time() - start:.0f} CPU-seconds")
    plot(curves, args.plot)


if __name__ == "__main__":
    main()
