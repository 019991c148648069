"""Finds tensors that can stand in for a factor on a tied readout.

A tied matrix cannot be of one size as an embedding and of another as a readout. But the layer before the readout can
be smaller instead. Or the matrix can be small, and the layers after the embedding larger.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from latebloom.training.mup.trace import Call, Trace, Value
from latebloom.training.mup.uses import Use, product_in

_TRIED_FACTOR = 2.0**-6  # A power of two rounds nothing, and a small one shows a norm's eps.
_TOLERANCE = 1e-5  # of the change that the factor makes
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_CELLS = ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
_JOINING = ("add", "sub", "cat", "concat", "stack")

Powers = dict[str, int]  # by parameter: 1 if it takes the factor, and -1 if it takes the inverse


def _weights_applied(call: Call, value: Value) -> list[str]:
    """The matrices that the call multiplies this input by."""
    weights = [each.weight for each in call.inputs if each.weight]
    if call.name in _RECURRENT and value is call.inputs[0]:
        return [name for name in weights if name.removesuffix("_reverse").endswith("weight_ih_l0")]
    if call.name in _CELLS and value is call.inputs[0]:
        return weights[:1]
    return [operand.weight for operand, _ in product_in(call) if operand.weight]


def _is_layer(call: Call) -> bool:
    return call.name not in _JOINING and any(value.weight for value in call.inputs)


def _around(start: Iterable[Value], readouts: Mapping[int, str]) -> Powers:
    """What must change for these activations to take a factor, and no others but those between the same layers."""
    powers: Powers = {}
    waiting = list(start)
    seen = set()
    while waiting:
        value = waiting.pop()
        if value in seen or not value.is_learned:
            continue
        seen.add(value)
        if value.weight:
            powers[value.weight] = 1
            continue
        if value.maker and _is_layer(value.maker):
            powers |= {each.weight: 1 for each in value.maker.inputs if each.weight}
        elif value.maker:
            waiting += value.maker.inputs
        for call in value.users:
            if not _is_layer(call):
                waiting += call.outputs
            elif call.index not in readouts:
                powers |= dict.fromkeys(_weights_applied(call, value), -1)
    return powers


def find_carriers(
    model: nn.Module,
    run: Callable[[Trace], list[Tensor]],
    readouts: Mapping[str, Sequence[Use]],
    inputs: Mapping[str, Sequence[Use]],
) -> Powers | None:
    """Both mappings have the uses of each tied matrix. `run` makes a forward pass, and returns its losses."""
    calls = {use.call.index: name for name, uses in readouts.items() for use in uses}
    features = [
        operand
        for uses in readouts.values()
        for use in uses
        for operand, _ in product_in(use.call)
        if not operand.weight
    ]
    embedded = [value for uses in inputs.values() for use in uses for value in use.call.outputs[:1]]
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    weights = {name: _disturbed(parameter) for name, parameter in parameters.items()}

    def outcome(powers: Powers, factor: float) -> Tensor:
        stand_ins = weights | {name: weights[name] * _TRIED_FACTOR**power for name, power in powers.items()}
        trace = Trace(model, stand_ins, {index: (name, factor) for index, name in calls.items()})
        losses = run(trace)
        return torch.cat([tensor.reshape(-1).float().cpu() for tensor in (*trace.results, *losses)])

    wanted = outcome({}, _TRIED_FACTOR)
    change = (outcome({}, 1.0) - wanted).abs().max()
    for start in (features, embedded):
        powers = _around(start, calls)
        is_trainable = bool(powers) and powers.keys() <= weights.keys()
        if is_trainable and (outcome(powers, 1.0) - wanted).abs().max() < _TOLERANCE * change:
            return powers
    return None


def readout_layers(model: nn.Module, traced: Trace, name: str, readouts: Sequence[Use]) -> list[str]:
    """The nn.Linears that could be given a matrix of their own, if those make all of its uses as a readout."""
    matrix = model.get_parameter(name)
    holders = {path: module for path, module in model.named_modules() if getattr(module, "weight", None) is matrix}
    calls = {use.call for use in readouts}
    made = {
        path: {value.maker for value in traced.outputs.get(path, ())}
        for path, module in holders.items()
        if type(module).forward is nn.Linear.forward
    }
    layers = [path for path in made if made[path] and made[path] <= calls]
    is_complete = calls == {call for path in layers for call in made[path]}
    return layers if is_complete and len(layers) < len(holders) else []


def _disturbed(parameter: Tensor) -> Tensor:
    """A bias of zeros would pass for one that takes any factor."""
    size = float(parameter.detach().abs().mean()) or 0.1
    return parameter.detach() + torch.randn_like(parameter) * size / 2
