"""The networks. All work on the coarse grid, with a fine cell per channel, which saves factor² in compute."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import latebloom as lb

from .scales import Scales, filled, interpolate


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.gelu(self.first(x)))


def _stack(width: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(width) for _ in range(blocks)))


class ULevel(nn.Module):
    """Residual blocks on either side of a detour through `below` ever coarser grids. Any grid size will do."""

    def __init__(self, width: int, blocks: int, below: int) -> None:
        super().__init__()
        self.before = _stack(width, blocks)
        self.after = _stack(width, blocks)
        self.detour = nn.Sequential(
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            ULevel(2 * width, blocks, below - 1) if below > 1 else _stack(2 * width, blocks),
            nn.Conv2d(2 * width, width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        return self.after(x + F.interpolate(self.detour(x), x.shape[2:]))


def network(kind: str, inputs: int, outputs: int, width: int, blocks: int, levels: int) -> nn.Module:
    """Its output starts at zero, so that the untrained model is bilinear interpolation."""
    if kind == "linear":
        body: list[nn.Module] = []
        head = nn.Conv2d(inputs, outputs, 5, padding=2, padding_mode="replicate")
    else:
        stem = nn.Conv2d(inputs, width, 3, padding=1, padding_mode="replicate")
        body = [stem, ULevel(width, blocks, levels) if kind == "unet" else _stack(width, blocks)]
        head = nn.Conv2d(width, outputs, 3, padding=1)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(*body, head)


class Downscaler(nn.Module):
    """From coarse grids (batch, variables, h, w) to fine ones, both in physical units. NaN marks a missing input.

    `static` (batch, static variables, H, W) defaults to the training file's, for its whole grid.
    """

    coarse_mean: Tensor
    coarse_spread: Tensor
    static_mean: Tensor
    static_spread: Tensor
    detail: Tensor
    static: Tensor | None

    def __init__(self, network: nn.Module, factor: tuple[int, int], scales: Scales, static: Tensor | None) -> None:
        super().__init__()
        self.network = network
        self.factor = factor
        for name, value in {**scales._asdict(), "static": static}.items():
            self.register_buffer(name, None if value is None else value.clone())

    def forward(self, coarse: Tensor, static: Tensor | None = None) -> Tensor:
        coarse = filled(coarse, self.coarse_mean)
        down, across = self.factor
        features = (coarse - self.coarse_mean) / self.coarse_spread
        if len(self.static_mean):
            if static is None:
                static = self._static(coarse)
            static = (static - self.static_mean) / self.static_spread
            cells = static.nan_to_num().unflatten(3, (-1, across)).unflatten(2, (-1, down))
            features = torch.cat([features, cells.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)], 1)
        cells = self.network(features).unflatten(1, (-1, down, across))  # (n, variables, down, across, h, w)
        residual = cells.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)
        return interpolate(coarse[:, : len(self.detail)], self.factor) + residual * self.detail

    def _static(self, coarse: Tensor) -> Tensor:
        needed = coarse.shape[2] * self.factor[0], coarse.shape[3] * self.factor[1]
        if self.static is None or self.static.shape[1:] != needed:
            raise lb.InputError("this model needs the static inputs of these grids: call model(coarse, static).")
        return self.static.expand(coarse.shape[0], -1, -1, -1)
