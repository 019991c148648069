"""The LSTM's task."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

import latebloom as lb

from . import dynamic, prediction
from .corpus import UNKNOWN, UNSCORED
from .lstm import Lstm, Shape, State
from .params import LanguageModelParams
from .prediction import Batch, Predictor
from .text_task import TextTask
from .token_file import write_tokens


class LanguageModel(TextTask):
    Params = LanguageModelParams
    hp: LanguageModelParams

    def _shape(self, hp: LanguageModelParams) -> Shape:
        return Shape(len(self.vocabulary), hp.hidden, hp.layers, hp.embedding_ratio, hp.tied)

    def derived_params(self, hp: LanguageModelParams) -> Mapping[str, Any]:
        return {"hidden": self._shape(hp).hidden_within(hp.budget)} if hp.budget else {}

    def model(self, hp: LanguageModelParams) -> Lstm:
        return Lstm(self._shape(hp), hp.input_dropout, hp.layer_dropout, hp.output_dropout)

    def data(self, split: str, hp: LanguageModelParams) -> Dataset[Any] | None:
        samples = super().data(split, hp)
        return samples if samples is None or self._episodic else lb.Streams(samples)

    def forward_stream(self, model: Lstm, batch: Batch, state: State | None) -> tuple[Tensor, State]:
        return model.advance(batch[0], state)

    def evaluate(self, model: Lstm, split: str, evaluator: lb.Evaluator) -> Mapping[str, float]:
        hp = self.hp
        predictor = self._predictor(model)
        fitted = {}
        if hp.temperature == "fit":
            seen = prediction.in_order(predictor, evaluator.batches("val"))
            temperature = evaluator.once(lambda: prediction.fit_temperature(seen, hp.temperature_tokens))
            fitted = {"temperature": temperature}
        else:
            temperature = hp.temperature
        predictor = prediction.tempered(predictor, temperature)
        # A pass at batch size 1 over the whole training set is rarely meant, and would be the slowest part by far.
        adapts = hp.evaluation == "dynamic" and split != "train"
        file = hp.token_file if split != "train" or "{split}" in (hp.token_file or "") else None
        if adapts or file:
            return evaluator.once(lambda: self._read_through(model, predictor, split, evaluator, adapts, file)) | fitted
        return evaluator.score(split, predictor) | fitted

    def _predictor(self, model: Lstm) -> Predictor:
        hp = self.hp
        predictor = prediction.deterministic(model)
        powers = {"arithmetic": 1.0, "geometric": 0.0, "power": hp.power}
        if hp.evaluation in powers:
            predictor = prediction.monte_carlo(model, hp.samples, powers[hp.evaluation], hp.dropout_multiplier)
        return prediction.stateless(predictor) if self._episodic else predictor

    def _read_through(
        self, model: Lstm, predictor: Predictor, split: str, evaluator: lb.Evaluator, adapts: bool, file: str | None
    ) -> dict[str, float]:
        """Score the split as one stream, in the text's order."""
        hp = self.hp
        segments = evaluator.batches(split, batch_size=1)
        if adapts:
            model.train()  # cuDNN has no gradients in eval mode. The predictor keeps dropout off.
            training = itertools.islice(evaluator.batches("train", hp.batch_size), hp.dynamic_batches)
            rms = dynamic.gradient_rms(model, predictor, training)
            seen = dynamic.adapting(model, predictor, segments, rms, hp.dynamic_lr, hp.dynamic_decay, hp.dynamic_eps)
        else:
            seen = prediction.in_order(predictor, segments)
        scored = []
        for logits, targets in seen:
            ids = targets[targets != UNSCORED]
            scored.append((ids, logits[targets != UNSCORED].log_softmax(1).gather(1, ids[:, None])[:, 0]))
        ids, log_p = (torch.cat(parts).cpu() for parts in zip(*scored, strict=True))
        if file:
            path = Path(file.replace("{split}", split)).expanduser()
            write_tokens(path, [self.vocabulary.tokens[index] for index in ids.tolist()], log_p.tolist())
        means = {"loss": -log_p.double().mean().item(), "unknown": (ids == UNKNOWN).double().mean().item()}
        return means | self.derived_metrics(means)
