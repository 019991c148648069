"""Lists what programs may rely on: names, signatures, commands, flags and sweep keys."""

import dataclasses
import inspect
import typing

import pydantic
import typer.main

import latebloom as lb
from latebloom.cli.main import app


def parameters(function):
    """Each parameter as [name, kind, default], with no default where it is required."""
    listed = []
    for parameter in inspect.signature(function).parameters.values():
        entry = [parameter.name, parameter.kind.name]
        if parameter.default is not parameter.empty:
            entry.append("<function>" if inspect.isfunction(parameter.default) else repr(parameter.default))
        listed.append(entry)
    return listed


def members(name, cls, constructor=True):
    """The public methods, properties and fields that latebloom's own classes give to `cls`."""
    found = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("latebloom"):
            continue
        for member, value in vars(base).items():
            if member == "__init__" and constructor and inspect.isfunction(value):
                found[name] = parameters(value)
            elif not member.startswith(("_", "model_")):
                found[f"{name}.{member}"] = parameters(value) if inspect.isfunction(value) else []
    if dataclasses.is_dataclass(cls):
        found |= {f"{name}.{field.name}": [] for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    return found


def returned(function):
    return typing.get_type_hints(function)["return"]


def python_names():
    found = {}
    for name in lb.__all__:
        value = getattr(lb, name)
        found[name] = parameters(value) if inspect.isfunction(value) else []
        if inspect.isclass(value):
            found |= members(name, value, constructor=name != "Evaluator")  # Users are handed an Evaluator.
    for name in lb.metrics.__all__:
        found[f"metrics.{name}"] = parameters(getattr(lb.metrics, name))

    result, law = returned(lb.search), returned(lb.fit_scaling_law)
    handed_out = {
        "fit()": returned(lb.fit),
        "search()": result,
        "search().best": returned(result.best.fget),
        "fit_scaling_law()": law,
        "fit_scaling_law().forecast()": returned(law.forecast),
    }
    for method, argument in [
        ("on_fit_start", "start"),
        ("on_train_end", "done"),
        ("before_update", "update"),
        ("after_checkpoint", "saved"),
    ]:
        handed_out[f"Callback.{method}({argument})"] = typing.get_type_hints(getattr(lb.Callback, method))[argument]
    for name, cls in handed_out.items():
        found |= members(name, cls, constructor=False)
    return found


def commands(command=None, name="latebloom"):
    """Each command's arguments in order, and each of its flags, with their defaults."""
    command = command or typer.main.get_command(app)
    found = {name: []}
    for parameter in command.params:
        default = [] if parameter.required else [repr(parameter.default)]
        if parameter.param_type_name == "argument":
            found[name].append([parameter.name, "POSITIONAL_ONLY", *default])
        else:
            found[name] += [[flag, "KEYWORD_ONLY", *default] for flag in parameter.opts]
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def keys(annotation, under):
    """The dotted keys of a settings class, with their defaults and the words that they take."""
    found = {}
    if inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        for name, field in annotation.model_fields.items():
            plain = not field.is_required() and not isinstance(field.default, pydantic.BaseModel)
            default = [repr(field.get_default(call_default_factory=True))] if plain else []
            found[f"{under}.{name}"] = [[name, "KEYWORD_ONLY", *default]]
            found |= keys(field.annotation, f"{under}.{name}")
    elif typing.get_origin(annotation) is typing.Literal:
        found |= {f"{under}={word}": [] for word in typing.get_args(annotation)}
    else:
        for inner in typing.get_args(annotation):
            found |= keys(inner, under)
    return found


def public_surface():
    loop_settings = inspect.getmodule(lb.Sweep).LoopSettings
    return (
        python_names() | commands() | keys(lb.Sweep, "sweep") | keys(loop_settings, "loop") | keys(lb.Params, "params")
    )
