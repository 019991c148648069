"""The grokking task. Its defaults are the paper's setting."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import latebloom as lb

from .optimizer import adamw
from .tables import MODULAR, ON_S5, element_count, is_prime, split_table
from .transformer import Transformer


class Grokking(lb.Task):
    class Params(lb.Params):
        operation: str = "x/y"
        modulus: int = Field(97, ge=2, le=4096)
        train_fraction: float = Field(0.5, gt=0, lt=1)
        label_noise: float = Field(0.0, ge=0, le=1)
        split_seed: int = Field(0, ge=0, lt=2**32)

        layers: int = Field(2, ge=1)
        width: int = Field(128, ge=1)
        heads: int = Field(4, ge=1)
        operator_token: bool = True
        dropout: float = Field(0.0, ge=0, lt=1)

        weight_decay: float = Field(1.0, ge=0)
        decay_toward: Literal["zero", "initial"] = "zero"
        beta1: float = Field(0.9, ge=0, lt=1)
        beta2: float = Field(0.98, ge=0, lt=1)
        weight_noise: float = Field(0.0, ge=0)
        update_noise: float = Field(0.0, ge=0)

        @field_validator("operation")
        @classmethod
        def _known(cls, operation: str) -> str:
            if operation not in MODULAR and operation not in ON_S5:
                raise ValueError(f'"{operation}" is no operation. Choose from: {", ".join([*MODULAR, *ON_S5])}.')
            return operation

        @model_validator(mode="after")
        def _consistent(self) -> Self:
            if "/" in self.operation and not is_prime(self.modulus):
                raise ValueError(f"{self.operation} needs a prime modulus, got {self.modulus}. Try 97.")
            if self.width % self.heads:
                raise ValueError(f"width must be a multiple of heads, got {self.width} and {self.heads}.")
            return self

    def _splits(self, hp: Params) -> dict[str, TensorDataset]:
        return split_table(hp.operation, hp.modulus, hp.train_fraction, hp.label_noise, hp.split_seed)

    def data(self, split: str, hp: Params) -> TensorDataset | None:
        return self._splits(hp).get(split)

    def derived_params(self, hp: Params) -> Mapping[str, Any]:
        if "batch_size" in hp.model_fields_set:
            return {}
        return {"batch_size": min(512, (len(self._splits(hp)["train"]) + 1) // 2)}

    def model(self, hp: Params) -> nn.Module:
        elements = element_count(hp.operation, hp.modulus)
        return Transformer(elements, hp.layers, hp.width, hp.heads, hp.dropout, hp.operator_token)

    def optimizer(self, model: nn.Module, hp: Params) -> torch.optim.Optimizer:
        betas = (hp.beta1, hp.beta2)
        return adamw(model.parameters(), hp.lr, betas, hp.weight_decay, hp.decay_toward == "initial", hp.update_noise)

    def forward(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        if not (model.training and self.hp.weight_noise):
            return model(batch[0])
        noisy = {name: w + self.hp.weight_noise * torch.randn_like(w) for name, w in model.named_parameters()}
        return torch.func.functional_call(model, noisy, (batch[0],))

    def losses(self, output: Tensor, batch: list[Tensor]) -> dict[str, lb.Mean]:
        return {"loss": lb.mean(F.cross_entropy(output, batch[1], reduction="none"))}

    def scores(self, output: Tensor, batch: list[Tensor]) -> dict[str, lb.Mean]:
        return {**self.losses(output, batch), "accuracy": lb.metrics.accuracy(output, batch[1])}
