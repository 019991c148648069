"""What keeps a trial out of any stack, as far as its settings and its parts show."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from latebloom.training.compiling import has_compiled_part
from latebloom.training.data.indexed import IndexedSource
from latebloom.training.optimization import has_step_hooks
from latebloom.training.single_samples import batch_norms
from latebloom.training.stack.member import Member

_OPTIMIZERS = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
_EVENTS_OF_A_STEP = ("on_batch_start", "before_update", "on_batch_end")
_NOISE = 1e-4  # of the gradient of the same layer's weight
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def obstacle(member: Member) -> str | None:
    """A clause that follows "trains alone, because"."""
    return _in_settings(member) or _in_data(member) or _in_optimizer(member) or _in_model(member.model)


def bias_of_noise(member: Member) -> str | None:
    """After a step. BatchNorm cancels the bias before it, so that has only rounding error for a gradient.

    Adam makes whole steps of it, and the running mean lags behind them, so the rounding shows in every evaluation.
    """
    has_running_mean = any(layer.track_running_stats for layer in batch_norms(member.model, 1).values())
    if not has_running_mean or isinstance(member.train_step.optimization.optimizer, torch.optim.SGD):
        return None
    for name, layer in member.model.named_modules():
        of_weight, of_bias = (getattr(getattr(layer, part, None), "grad", None) for part in ("weight", "bias"))
        if of_weight is None or of_bias is None or of_bias.dtype != torch.float32:
            continue
        if of_bias.abs().max() < _NOISE * of_weight.abs().max():
            return (
                f"BatchNorm cancels {name}.bias, which Adam then moves by rounding error alone, and a stack rounds "
                "differently. Give that layer bias=False"
            )
    return None


def _in_settings(member: Member) -> str | None:
    settings = member.learner.settings
    for key in ("max_seconds", "compile", "activation_checkpointing", "micro_batch_size", "loader_workers"):
        if getattr(settings, key):
            return f"loop.{key} is set"
    if settings.training_samples > 1:
        return "loop.training_samples is above 1"
    if settings.precision == "fp16":
        return "fp16 scales each trial's loss in its own way"
    if member.train_step.averaging.started:
        return "loop.average has begun"
    for event in _EVENTS_OF_A_STEP:
        if member.trainer.callback_list.wants(event):
            return f"a callback has {event}, which runs at every step"
    return None


def _in_data(member: Member) -> str | None:
    loader = member.learner.required_loader("train")
    if not isinstance(loader, IndexedSource):
        return "its data is a stream, which has no fixed place to go on from"
    if loader.ordered:
        return "lb.Streams carries state from step to step"
    if batch_norms(member.model, 1) and loader.leaves_a_sample_alone(training=True):
        return "a batch has a single sample, which BatchNorm needs help with (loop.drop_last avoids that)"
    return None


def _in_optimizer(member: Member) -> str | None:
    optimization = member.train_step.optimization
    optimizer = optimization.optimizer
    if type(optimizer) not in _OPTIMIZERS:
        return f"its optimizer is {type(optimizer).__name__}, and a stack has only torch's AdamW, Adam and SGD"
    if has_step_hooks(optimizer) or ("step" in vars(optimizer) and optimization.scheduler is None):
        return "its optimizer has hooks"
    for option in ("amsgrad", "maximize", "differentiable"):
        if any(group.get(option) for group in optimizer.param_groups):
            return f"its optimizer has {option}=True"
    weights = optimization.parameters()
    if {weight.dtype for weight in weights} not in ({torch.float32}, {torch.float64}):
        return "its weights are not all float32, nor all float64"
    if any(weight.grad is not None and weight.grad.is_sparse for weight in weights):
        return "it has sparse gradients"
    return None


def _in_model(model: nn.Module) -> str | None:
    if has_compiled_part(model):
        return "a part of its model is compiled"
    for name, module in model.named_modules():
        if any(getattr(module, table) for table in _MODULE_HOOKS):
            return f"{name or 'its model'} has hooks, which a stack would call for one trial only"
    if any(map(is_lazy, model.parameters())):
        return "a lazy layer has not been used yet"
    return None
