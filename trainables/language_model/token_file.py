"""Per-token log-probabilities as a CSV file."""

import csv
from collections.abc import Sequence
from pathlib import Path

import latebloom as lb


def write_tokens(path: Path, tokens: Sequence[str], log_probabilities: Sequence[float]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            writer.writerow(["token", "log_probability"])
            writer.writerows(zip(tokens, (round(value, 7) for value in log_probabilities), strict=True))
    except OSError as error:
        raise lb.InputError(f"params.token_file: {path} cannot be written: {error.strerror}.") from None
