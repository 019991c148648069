"""Small models whose width is a parameter, and a task that trains any of them on random tokens."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import latebloom as lb
from latebloom.config.loop_settings import LoopSettings
from latebloom.training.learner import Learner
from latebloom.training.parallel import DistributedContext

VOCABULARY = 11
LENGTH = 5
BASE = {"width": 8}


def tokens(count=16):
    return torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(1))


def mlp(hp):
    width = hp.width
    layers = [nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width), nn.Tanh()]
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY))


class Transformer(nn.Module):
    """`tie` is None, "parameter", "linear" or "matmul". `scale` is a function of the head's size."""

    def __init__(self, width, tie=None, heads=None, scale=None, final=nn.LayerNorm):
        super().__init__()
        self.tie, self.scale, self.heads = tie, scale, heads or width // 4
        self.embed = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(1, LENGTH, width) * 0.1)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.final = final(width)
        if tie in (None, "parameter"):
            self.head = nn.Linear(width, VOCABULARY)
        if tie == "parameter":
            self.head.weight = self.embed.weight

    def forward(self, inputs):
        h = self.embed(inputs) + self.positions[:, : inputs.shape[1]]
        q, k, v = self.qkv(self.norm(h)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scale = self.scale(q.shape[-1]) if self.scale else None
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        h = self.final(h + self.mix(attended.transpose(1, 2).flatten(2)))
        if self.tie == "linear":
            return F.linear(h, self.embed.weight)
        return h @ self.embed.weight.T if self.tie == "matmul" else self.head(h)


class Tokens(lb.Task):
    """Predicts the tokens in reverse."""

    def __init__(self, build=mlp, make_optimizer=None):
        self.build, self.make_optimizer = build, make_optimizer

    def model(self, hp):
        return self.build(hp)

    def data(self, split, hp):
        return TensorDataset(tokens(), tokens().flip(1))

    def losses(self, output, batch):
        logits = getattr(output, "logits", output)
        return {"loss": lb.mean(F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), reduction="none"))}

    def optimizer(self, model, hp):
        return self.make_optimizer(model.parameters()) if self.make_optimizer else super().optimizer(model, hp)


class TiedTokens(Tokens):
    def model(self, hp):
        return Transformer(hp.width, "parameter")


class HookedTokens(Tokens):
    def model(self, hp):
        return Transformer(hp.width, "parameter", final=nn.Identity)


class GemmaTokens(Tokens):
    """Its embedding is multiplied by the root of the width, and its norms' gains are 1 + weight."""

    def model(self, hp):
        import transformers as hf

        heads = {"num_attention_heads": hp.width // 4, "num_key_value_heads": hp.width // 4, "head_dim": 4}
        sizes = {"vocab_size": VOCABULARY, "hidden_size": hp.width, "intermediate_size": hp.width}
        return hf.GemmaForCausalLM(hf.GemmaConfig(num_hidden_layers=1, **sizes, **heads))


def learner_of(task, params, mup=BASE, **loop):
    task = task if isinstance(task, lb.Task) else Tokens(task)
    params = params if isinstance(params, dict) else {"width": params}
    settings = LoopSettings(epochs=1, mup=mup, **loop)
    return Learner(task, params, settings, DistributedContext(), lambda topic, text: None)
