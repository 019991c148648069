"""Tiny models that are put under muP by hand, with faults to plant, for the coordinate check."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import latebloom as lb

BASE = 16
CLASSES = 10


def ratio(hp):
    """How many times the base width. Without muP, nothing is scaled by it."""
    return 1 if hp.fault == "standard" else hp.width / BASE


class Readout(nn.Linear):
    def __init__(self, hp, outputs=CLASSES):
        super().__init__(hp.width, outputs, bias=False)
        self.factor = 1 if hp.fault == "readout" else 1 / ratio(hp)
        self.weight.data *= 0 if hp.zero else math.sqrt(ratio(hp))

    def forward(self, x):
        return super().forward(x * self.factor)


class ByHand(lb.Task):
    """Table 8 of Yang et al. 2022: the readout has a factor, and is then trained like an input layer."""

    class Params(lb.Params):
        width: int = BASE
        optimizer: str = "adam"
        fault: str = ""
        zero: bool = False
        kind: str = ""

    def inputs(self, generator):
        return torch.randn(256, 12, generator=generator)

    def data(self, split, hp):
        generator = torch.Generator().manual_seed(0)
        inputs = self.inputs(generator)
        shape = inputs.shape if inputs.dtype == torch.int64 else inputs.shape[:1]
        return TensorDataset(inputs, torch.randint(CLASSES, shape, generator=generator))

    def losses(self, output, batch):
        return {"loss": lb.mean(F.cross_entropy(output.flatten(0, -2), batch[1].flatten(), reduction="none"))}

    def optimizer(self, model, hp):
        m = ratio(hp)
        groups = []
        for weight in model.parameters():
            wide_axes = sum(size % hp.width == 0 for size in weight.shape)
            factor = {"sgd": (1, m, 1), "adam": (1, 1, 1 / m)}[hp.optimizer][wide_axes]
            if wide_axes == 2:
                factor *= {"fast": m, "slow": 1 / m}.get(hp.fault, 1)
            groups.append({"params": [weight], "lr": hp.lr * factor, "weight_decay": hp.weight_decay / factor})
        if hp.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=0.9)
        return torch.optim.AdamW(groups)


def linear(hp, inputs, outputs):
    """torch draws a bias by the fan-in, so a wide layer's would shrink."""
    layer = nn.Linear(inputs, outputs)
    layer.bias.data *= math.sqrt(ratio(hp)) if inputs % hp.width == 0 else 1
    return layer


class Mlp(ByHand):
    def model(self, hp):
        width = hp.width
        return nn.Sequential(linear(hp, 12, width), nn.ReLU(), linear(hp, width, width), nn.ReLU(), Readout(hp))


class NormedMlp(ByHand):
    def model(self, hp):
        layers = [linear(hp, 12, hp.width)]
        for _ in range(4):
            layers += [nn.LayerNorm(hp.width), nn.Tanh(), nn.Dropout(0.3), linear(hp, hp.width, hp.width)]
        return nn.Sequential(*layers, nn.LayerNorm(hp.width), Readout(hp))


class Cnn(ByHand):
    def inputs(self, generator):
        return torch.randn(256, 3, 5, 5, generator=generator)

    def model(self, hp):
        layers = []
        for inputs in (3, hp.width):
            layers += [nn.Conv2d(inputs, hp.width, 3), nn.BatchNorm2d(hp.width), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers, nn.Flatten(), Readout(hp))


class Tokens(ByHand):
    def inputs(self, generator):
        return torch.randint(CLASSES, (256, 6), generator=generator)


class _Recurrent(nn.Module):
    def __init__(self, hp):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, hp.width)
        self.lstm = nn.LSTM(hp.width, hp.width, batch_first=True)
        self.head = Readout(hp)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


class Lstm(Tokens):
    def model(self, hp):
        return _Recurrent(hp)


class _Attention(nn.Module):
    def __init__(self, hp):
        super().__init__()
        self.query, self.key, self.value, self.out = (linear(hp, hp.width, hp.width) for _ in range(4))
        self.is_written_out = "softmax" in hp.kind
        size = hp.width // 2
        self.scale = size**-0.5 * (1 if hp.fault == "attention" else ratio(hp) ** -0.5)
        if hp.zero:
            nn.init.zeros_(self.out.weight)

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (2, -1)).transpose(1, 2) for part in (self.query, self.key, self.value))
        if self.is_written_out:
            future = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
            mixed = (q @ k.mT * self.scale).masked_fill(future, -math.inf).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class _Gpt(nn.Module):
    def __init__(self, hp):
        super().__init__()
        width = hp.width
        self.embed = nn.Embedding(CLASSES, width)
        self.positions = nn.Parameter(torch.randn(6, width) * 0.1)
        self.embed.weight.data *= 0.1
        self.attention = nn.Sequential(nn.LayerNorm(width), _Attention(hp))
        self.mlp = nn.Sequential(nn.LayerNorm(width), linear(hp, width, width), nn.GELU(), linear(hp, width, width))
        self.norm = nn.LayerNorm(width)
        self.head = Readout(hp)
        self.is_functional = "functional" in hp.kind
        if "tied" in hp.kind:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions
        x = x + self.attention(x)
        x = self.norm(x + self.mlp(x))
        return F.linear(x * self.head.factor, self.head.weight) if self.is_functional else self.head(x)


class Gpt(Tokens):
    def model(self, hp):
        return _Gpt(hp)


class Encoder(Tokens):
    """torch fixes its attention scale, so under muP the heads grow in number."""

    def model(self, hp):
        heads = 2 if hp.fault == "attention" else hp.width // 8
        layer = nn.TransformerEncoderLayer(hp.width, heads, hp.width, batch_first=True)
        return nn.Sequential(nn.Embedding(CLASSES, hp.width), nn.TransformerEncoder(layer, 1), Readout(hp))


class _FactorAfter(nn.Module):
    def __init__(self, hp):
        super().__init__()
        self.body = nn.Sequential(linear(hp, 12, hp.width), nn.ReLU())
        self.head = nn.Linear(hp.width, CLASSES, bias=False)
        self.ratio = ratio(hp)
        self.head.weight.data *= math.sqrt(self.ratio)

    def forward(self, x):
        return self.head(self.body(x)) / self.ratio


class FactorAfter(ByHand):
    def model(self, hp):
        return _FactorAfter(hp)


class WarmedUp(Mlp):
    def scheduler(self, optimizer, hp, steps):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(max(step - 6, 0) / 4, 1))


class Exploding(Mlp):
    def losses(self, output, batch):
        return {"loss": lb.mean(output.sum(1) * (math.inf if self.hp.width > 100 else 1))}


class Nested(lb.Task):
    class Params(lb.Params):
        channels: list[int] = [16, 32]  # noqa: RUF012

    data, inputs, losses = ByHand.data, ByHand.inputs, ByHand.losses

    def model(self, hp):
        first, second = hp.channels
        return nn.Sequential(nn.Linear(12, first), nn.Linear(first, second), nn.Linear(second, CLASSES))


def own_loop(trial):
    return 0.0
