"""Record a table of grokking curves for `latebloom replay`: addition mod 23, a one-layer transformer.

Usage: python benchmarks/record_grokking.py [OUT] [--configurations 80]

Addition commutes, so validation accuracy rises part of the way by memory alone, which subtraction's does not.
"""

import argparse
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from latebloom.trainables.grokking import Grokking

import latebloom as lb
from latebloom.config.space import Choice, Dimension, Range, Space
from latebloom.samplers.random import Random

FIXED = {"operation": "x+y", "modulus": 23, "train_fraction": 0.55, "layers": 1, "operator_token": False}
SPACE = Space(
    (
        Dimension("lr", Range(5e-4, 3e-2, log=True)),
        Dimension("weight_decay", Range(0.01, 3, log=True)),
        Dimension("width", Choice((24, 32))),
        Dimension("batch_size", Choice((50, 100))),
    )
)
METRICS = ("val/loss", "val/accuracy", "full_train/loss", "full_train/accuracy", "seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path(__file__).parent / "tables/grokking_addition.parquet")
    parser.add_argument("--configurations", type=int, default=80)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    task = Grokking()
    sampler = Random(SPACE, seed=0)
    rows = []
    for number in range(arguments.configurations):
        point = sampler.sample(number, {}, [])
        result = lb.fit(
            task, FIXED | point, epochs=40, steps_per_epoch=40, seed=number, device="cpu", callbacks=[lb.Statistics()]
        )
        params = {f"hp_{key}": value for key, value in point.items()}
        for row in result.history:
            metrics = {name.replace("/", "_"): row[name] for name in METRICS}
            rows.append({"config_id": number, "epoch": row["epoch"], **metrics, **params})
        print(f"{number + 1}/{arguments.configurations} {point}: best val/loss {result.best_value:.3f}", flush=True)
    pq.write_table(pa.Table.from_pylist(rows), arguments.out, compression="zstd")


if __name__ == "__main__":
    main()
