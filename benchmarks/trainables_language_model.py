"""Train one character-level trial on a text file, split 90/5/5 in order, and report its bits per character.

Usage: python benchmarks/trainables_language_model.py tinyshakespeare.txt
"""

import argparse
import time

import torch
from latebloom.trainables.language_model import LanguageModel

import latebloom as lb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    args = parser.parse_args()
    torch.set_num_threads(1)
    result = lb.fit(
        LanguageModel(args.text),
        {"hidden": 192, "lr": 1e-2, "weight_decay": 0.05, "output_dropout": 0.05},
        epochs=4,
        schedule=[{"kind": "linear", "steps": 20}, {"kind": "cosine"}],
        clip_norm=1.0,
        full_train=False,
        device="cpu",
    )
    print(f"{result.metrics['val/bits_per_token']:.3f} validation bits per character")
    print(f"{time.process_time():.0f} CPU-seconds, imports included")


if __name__ == "__main__":
    main()
