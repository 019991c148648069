"""A forward pass as a graph of torch's calls, from which to read how each parameter is used."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# Calls that hand on the numbers of their first argument.
_REARRANGING = {
    *("T", "mT", "t", "transpose", "swapaxes", "permute", "movedim", "view", "view_as", "reshape", "flatten"),
    *("unflatten", "squeeze", "unsqueeze", "expand", "expand_as", "repeat", "getitem", "narrow", "chunk", "split"),
    *("unbind", "contiguous", "clone", "to", "type", "type_as", "float", "double", "half", "bfloat16", "dropout"),
}
_SHAPE_READERS = ("new_", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")
_SYNONYMS = {"rmul": "mul", "multiply": "mul", "truediv": "div", "true_divide": "div", "divide": "div", "radd": "add"}


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    maker: "Call | None" = None
    users: list["Call"] = field(default_factory=list)
    weight: str | None = None  # the parameter that it is, perhaps rearranged or times a number
    is_learned: bool = False  # whether it depends on any parameter
    is_of_weights: bool = False  # whether it depends on nothing else
    number: float | None = None  # if it is a single constant


@dataclass(eq=False)
class Call:
    index: int
    name: str
    args: list[Any]  # with a Value for each tensor
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)

    def argument(self, position: int, keyword: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword)

    def scaling(self) -> tuple[Value, float] | None:
        """The tensor and the factor, if all that this call does is multiply by a constant."""
        if self.name not in ("mul", "div") or len(self.args) != 2:
            return None
        first, second = self.args
        if self.name == "mul" and _number(first) is not None:
            first, second = second, first
        number = _number(second)
        if not (number and isinstance(first, Value)):
            return None
        return first, number if self.name == "mul" else 1 / number

    def passed_on(self) -> Value | None:
        """The input that comes out again, rearranged or times a constant."""
        if scaling := self.scaling():
            return scaling[0]
        # Picking from a stack of matrices, such as experts', gives matrices still.
        is_table = self.name == "getitem" and len(self.inputs[0].shape) <= 2
        is_lookup = is_table and any(index.shape for index in self.inputs[1:])
        return self.inputs[0] if self.name in _REARRANGING and self.inputs and not is_lookup else None


def _number(argument: Any) -> float | None:
    if isinstance(argument, Value):
        return argument.number
    return argument if isinstance(argument, int | float) else None


def _mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, item) for item in value)
    return {key: _mapped(change, item) for key, item in value.items()} if type(value) is dict else value


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name  # a property, such as T


class Trace(TorchFunctionMode):
    """Records the calls made inside it. It can also try out changes, without touching the model.

    `stand_ins` take the place of parameters, by name. `factors` multiply one parameter in one call, by its index.
    """

    def __init__(
        self,
        model: nn.Module,
        stand_ins: Mapping[str, Tensor] | None = None,
        factors: Mapping[int, tuple[str, float]] | None = None,
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.parameters: dict[str, Value] = {}
        self.outputs: dict[str, list[Value]] = {}  # by module: the first tensor that each call of it gave
        self.results: list[Tensor] = []  # of the calls in `factors`
        self._factors = factors or {}
        self._values = WeakIdKeyDictionary()
        self._stand_ins: dict[int, Tensor] = {}
        for name, parameter in model.named_parameters():
            value = self.parameters[name] = self._value(parameter)
            value.weight = name
            value.is_learned = True
            value.is_of_weights = True
            value.number = None
            if stand_ins and name in stand_ins:
                self._stand_ins[id(parameter)] = stand_ins[name]
                self._values[stand_ins[name]] = value

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._values[tensor] = _described(tensor, None)
        return self._values[tensor]

    def note_output(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        """A forward hook, once it is given the module's path."""
        known = [self._values[tensor] for tensor in _tensors_in(output)[:1] if tensor in self._values]
        self.outputs.setdefault(path, []).extend(known)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _mapped(lambda tensor: self._stand_ins.get(id(tensor), tensor), (args, kwargs or {}))
        tensors = _tensors_in([args, kwargs])
        full_name = _name_of(func)
        name = full_name.strip("_")
        described, described_keywords = _mapped(self._value, (list(args), kwargs))
        inputs = [self._value(tensor) for tensor in tensors]
        call = Call(len(self.calls), _SYNONYMS.get(name, name), described, described_keywords, inputs)
        self.calls.append(call)
        if call.index in self._factors:
            weight, factor = self._factors[call.index]
            args, kwargs = _mapped(lambda t: t * factor if self._value(t).weight == weight else t, (args, kwargs))
        result = func(*args, **kwargs)
        if call.index in self._factors:
            self.results += [tensor.clone() for tensor in _tensors_in(result)]
        does_nothing = name in _REARRANGING and any(result is tensor for tensor in tensors)
        if not (does_nothing or name.startswith(_SHAPE_READERS)):
            self._link(call, tensors[:1] if name == "setitem" else _tensors_in(result))
        return result

    def _link(self, call: Call, outputs: list[Tensor]) -> None:
        for tensor in outputs:
            value = self._values[tensor] = _described(tensor, call)
            call.outputs.append(value)
        for value in call.inputs if outputs else ():
            value.users.append(call)


def _described(tensor: Tensor, maker: Call | None) -> Value:
    is_dense = not (tensor.is_nested or tensor.is_sparse or tensor.is_sparse_csr)
    value = Value(tuple(tensor.shape), tensor.stride(), maker) if is_dense else Value((), (), maker)
    if maker:
        source = maker.passed_on()
        value.weight = source.weight if source else None
        value.is_learned = any(each.is_learned for each in maker.inputs)
        value.is_of_weights = value.is_learned and all(each.is_of_weights for each in maker.inputs)
    if is_dense and tensor.numel() == 1 and tensor.is_floating_point() and not (value.is_learned or tensor.is_meta):
        value.number = tensor.item()
    return value


def gain_before(value: Value) -> float:
    """The product of the constants that it has just been multiplied by."""
    gain = 1.0
    while value.maker and (source := value.maker.passed_on()):
        gain *= (value.maker.scaling() or (None, 1.0))[1]
        value = source
    return abs(gain)


def gain_after(call: Call) -> float:
    """The product of the constants that its result is multiplied by, before it has any other use."""
    gain = 1.0
    while len(call.outputs) == 1 and len(call.outputs[0].users) == 1:
        call = call.outputs[0].users[0]
        if not (call.passed_on() or call.name in ("add", "masked_fill")):
            break
        gain *= (call.scaling() or (None, 1.0))[1]
    return abs(gain)
