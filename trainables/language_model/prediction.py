"""Ways to predict with fixed weights: Monte Carlo dropout and a softmax temperature."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import latebloom as lb

from .corpus import UNSCORED
from .lstm import Lstm

Batch = list[Tensor]
Predictor = Callable[[Batch, Any], tuple[Tensor, Any]]  # a batch and a state to logits and the next state


def cross_entropy(logits: Tensor, targets: Tensor) -> lb.Mean:
    each = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=UNSCORED, reduction="none")
    return lb.mean(each, targets.flatten() != UNSCORED)


def deterministic(model: Lstm) -> Predictor:
    return lambda batch, state: model.advance(batch[0], state, dropout=0)


def monte_carlo(model: Lstm, samples: int, power: float, dropout: float) -> Predictor:
    """The power mean of the samples' distributions, normalised: 1 is the arithmetic mean and 0 the geometric.

    Each sample keeps its own recurrent state.
    """

    def predict(batch: Batch, states: Any) -> tuple[Tensor, Any]:
        total: Any = None
        after = []
        for state in states or [None] * samples:
            logits, state = model.advance(batch[0], state, dropout)
            after.append(state)
            log_p = logits.float().log_softmax(-1)
            if power:
                total = power * log_p if total is None else torch.logaddexp(total, power * log_p)
            else:
                total = log_p if total is None else total + log_p
        return (total / (power or samples)).log_softmax(-1), after

    return predict


def tempered(predictor: Predictor, temperature: float) -> Predictor:
    def predict(batch: Batch, state: Any) -> tuple[Tensor, Any]:
        logits, state = predictor(batch, state)
        return logits.float() / temperature, state

    return predictor if temperature == 1 else predict


def stateless(predictor: Predictor) -> Predictor:
    return lambda batch, state: (predictor(batch, None)[0], None)


def in_order(predictor: Predictor, batches: Iterable[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's logits and targets, with the state carried from one to the next."""
    state = None
    for batch in batches:
        logits, state = predictor(batch, _leading(state, len(batch[0])))
        yield logits, batch[1]


def _leading(state: Any, rows: int) -> Any:
    """The state of the streams that a short last batch still has, cut off from its history."""
    if isinstance(state, Tensor):
        return state[:rows].detach()
    return state and [_leading(part, rows) for part in state]


def fit_temperature(predictions: Iterable[tuple[Tensor, Tensor]], max_tokens: int) -> float:
    """The temperature from 0.1 to 10 with the lowest cross-entropy on the first `max_tokens` scored tokens."""
    kept = []
    room = max_tokens
    for logits, targets in predictions:
        scored = targets != UNSCORED
        kept.append((logits[scored][:room].float(), targets[scored][:room]))
        room -= len(kept[-1][1])
        if not room:
            break
    logits, targets = (torch.cat(parts) for parts in zip(*kept, strict=True))
    gaps = logits - logits.gather(1, targets[:, None])
    low, high = 0.1, 10.0
    for _ in range(16):  # The loss is convex in 1 / temperature, so the sign of its slope says which way to go.
        middle = math.sqrt(low * high)
        if ((gaps / middle).softmax(1) * gaps).sum() > 0:
            low = middle
        else:
            high = middle
    return math.sqrt(low * high)
