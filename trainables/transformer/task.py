"""The transformer's task."""

import torch
from pydantic import Field

import latebloom as lb

from ..language_model.text_task import TextTask
from .decoder import Decoder


class TransformerParams(lb.Params):
    lr: float = Field(3e-3, ge=0)
    window: int = Field(64, ge=1)

    width: int = Field(64, ge=1)
    layers: int = Field(2, ge=1)
    head_size: int = Field(16, ge=2, multiple_of=2)
    tied: bool = False
    dropout: float = Field(0.0, ge=0, lt=1)


class Transformer(TextTask):
    Params = TransformerParams

    def model(self, hp: TransformerParams) -> Decoder:
        return Decoder(len(self.vocabulary), hp.width, hp.layers, hp.head_size, hp.tied, hp.dropout)

    def optimizer(self, model: Decoder, hp: TransformerParams) -> torch.optim.Optimizer:
        matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        norms = [parameter for parameter in model.parameters() if parameter.ndim == 1]
        groups = [{"params": matrices, "weight_decay": hp.weight_decay}, {"params": norms, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr=hp.lr, betas=(0.9, 0.95), fused=True)
