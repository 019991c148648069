"""From a file's arrays to aligned coarse and fine samples, split by time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import latebloom as lb

from .files import read_arrays


class Samples(NamedTuple):
    """In physical units. A batch has the same four parts."""

    coarse: Tensor  # (n, coarse variables, h, w), NaN where missing
    static: Tensor  # (n, static variables, H, W), NaN where missing
    fine: Tensor  # (n, variables, H, W), 0 where not valid, since a masked NaN would still poison the gradient
    valid: Tensor  # (n, 1, H, W)


@dataclass(frozen=True)
class Source:
    path: Path
    variables: list[str]
    coarse: list[str]
    static: list[str]
    mask: str | None
    factor: tuple[int, int] | None
    tile: int


class Grids(NamedTuple):
    splits: dict[str, Samples]
    factor: tuple[int, int]
    tiled: bool  # the samples are different places, not different times


def load(source: Source, split: Sequence[float]) -> Grids:
    path = source.path
    masks = [source.mask] if source.mask else []
    names = [*source.variables, *source.coarse, *source.static, *masks] if source.variables else []
    arrays = {name: torch.from_numpy(array) for name, array in read_arrays(path, names).items()}
    for name, array in arrays.items():
        if array.ndim < 2 or not array.numel():
            raise lb.InputError(
                f'{path}: "{name}" has shape {tuple(array.shape)}, which is no grid. '
                "It needs (time, rows, columns) or (rows, columns)."
            )
    shape = arrays[source.variables[0]].shape

    def stacked(names: list[str], *allowed: Sequence[int]) -> Tensor:
        for name in names:
            if arrays[name].shape not in allowed:
                raise lb.InputError(
                    f'{path}: "{name}" has shape {tuple(arrays[name].shape)}, but beside "{source.variables[0]}" of '
                    f"shape {tuple(shape)} it needs {' or '.join(dict.fromkeys(str(tuple(s)) for s in allowed))}."
                )
        planes = [arrays[name].reshape(-1, *arrays[name].shape[-2:]) for name in names]
        return torch.stack(planes, 1) if planes else torch.empty(1, 0, *shape[-2:])

    fine = stacked(source.variables, shape)
    static = stacked(source.static, shape[-2:])
    valid = fine.isfinite().all(1, keepdim=True)
    if masks:
        valid &= stacked(masks, shape[-2:], shape).nan_to_num() != 0
    if source.coarse:
        coarse = stacked(source.coarse, (*shape[:-2], *arrays[source.coarse[0]].shape[-2:]))
        factor = _factor_between(source, fine, coarse)
    else:
        factor = source.factor or (4, 4)
        if shape[-2] < factor[0] or shape[-1] < factor[1]:
            raise lb.InputError(
                f'{path}: "{source.variables[0]}" has shape {tuple(shape)}, whose last two axes are smaller than the '
                f"factor {factor}. Put rows and columns last, or lower task_args.factor."
            )
        coarse = _blocks(fine, *factor).nanmean((3, 5))
    rows, columns = coarse.shape[2] * factor[0], coarse.shape[3] * factor[1]
    cropped = (part[..., :rows, :columns] for part in (static, fine.where(valid, 0), valid))
    samples = Samples(coarse, *cropped)
    if tiled := len(fine) == 1:
        sizes = [(source.tile, source.tile), *[(source.tile * factor[0], source.tile * factor[1])] * 3]
        samples = Samples(*(_tiles(part, *size) for part, size in zip(samples, sizes, strict=True)))
    else:
        samples = samples._replace(static=samples.static.expand(len(fine), -1, -1, -1))
    return Grids(_by_time(source, samples, split, tiled), factor, tiled)


def _factor_between(source: Source, fine: Tensor, coarse: Tensor) -> tuple[int, int]:
    down, odd_rows = divmod(fine.shape[2], coarse.shape[2])
    across, odd_columns = divmod(fine.shape[3], coarse.shape[3])
    if odd_rows or odd_columns or source.factor not in (None, (down, across)):
        times = source.factor or "a whole number of"
        raise lb.InputError(
            f"{source.path}: the fine grid's shape {tuple(fine.shape[2:])} is not {times} times "
            f"the coarse grid's {tuple(coarse.shape[2:])}. Crop both to the same area."
        )
    return down, across


def _blocks(grids: Tensor, rows: int, columns: int) -> Tensor:
    """(n, c, H, W) as (n, c, H // rows, rows, W // columns, columns), without the cells left over."""
    down, across = grids.shape[2] // rows, grids.shape[3] // columns
    return grids[..., : down * rows, : across * columns].reshape(*grids.shape[:2], down, rows, across, columns)


def _tiles(grids: Tensor, rows: int, columns: int) -> Tensor:
    return _blocks(grids, rows, columns).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)


def _by_time(source: Source, samples: Samples, split: Sequence[float], tiled: bool) -> dict[str, Samples]:
    count = len(samples.fine)
    scale = 1 if split[0] >= 1 else count
    first, second = (int(share * scale + 1e-6) for share in (split[0], sum(split)))
    if not 0 < first < second <= count:
        unit = "tiles" if tiled else "time steps"
        remedy = "task_args.tile or task_args.split" if tiled else "task_args.split"
        raise lb.InputError(
            f"{source.path} has {count} {unit}, too few for a training and a validation split of {list(split)}. "
            f"Use more data, or change {remedy}."
        )
    splits = {}
    for name, low, high in (("train", 0, first), ("val", first, second), ("test", second, count)):
        if low < high:
            splits[name] = Samples(*(part[low:high] for part in samples))
            if not splits[name].valid.any():
                masked = f', or "{source.mask}" is 0 there (the mask marks the cells to score)' if source.mask else ""
                raise lb.InputError(
                    f"{source.path} has no valid cell in its {name} split: "
                    f"{' or '.join(source.variables)} is missing everywhere{masked}."
                )
    for name, channel in zip(source.coarse, splits["train"].coarse.unbind(1), strict=False):
        if channel.isnan().all():
            raise lb.InputError(f'{source.path}: "{name}" has no valid cell in the train split.')
    return splits
