"""What `loop.mup` sees in a model, what it says that it cannot see, and what it refuses."""

import copy
from contextlib import closing

import pytest
import torch
from pydantic import BaseModel
from torch import nn, optim

import latebloom as lb
from latebloom.config.params import watch_reads
from support.mup_tasks import BASE, VOCABULARY, Tokens, Transformer, learner_of, mlp

pytestmark = pytest.mark.slow


class Around(nn.Module):
    """An embedding, then `use(part, h)`, then a readout of whatever width that gives."""

    def __init__(self, width, part, use=lambda part, h: part(h)):
        super().__init__()
        self.embed, self.part, self.use = nn.Embedding(VOCABULARY, width), part, use
        self.head = nn.Linear(use(part, torch.zeros(2, 5, width)).shape[-1], VOCABULARY)

    def forward(self, inputs):
        return self.head(self.use(self.part, self.embed(inputs)))


def bare(*shape):
    return nn.Parameter(torch.randn(shape))


def across(part, h):
    return part(h.mT).mT


def first(part, h):
    return part(h)[0]


def fans(mup):
    return {name: (each.role, each.fan_in, each.fan_out) for name, each in mup.tensors.items()}


@pytest.mark.parametrize(
    ("make", "use", "expected"),
    [
        (lambda w: nn.Linear(w, w + 8), None, {"part.weight": ("hidden", 4, 2.5), "part.bias": ("vector", 1, 2.5)}),
        (lambda w: nn.Conv1d(w, 3, 1), across, {"part.weight": ("output", 4, 1), "head.weight": ("fixed", 1, 1)}),
        (lambda w: nn.Conv1d(w, w, 3, padding=1, groups=w), across, {"part.weight": ("input", 1, 4)}),
        (lambda w: nn.Conv1d(w, w, 1, groups=2), across, {"part.weight": ("hidden", 4, 4)}),
        (lambda w: nn.ConvTranspose1d(w, 3, 1), across, {"part.weight": ("output", 4, 1)}),
        (lambda w: nn.ConvTranspose1d(w, w, 1, groups=w), across, {"part.weight": ("input", 1, 4)}),
        (lambda w: nn.GRU(w, 3), first, {"part.weight_ih_l0": ("output", 4, 1), "part.weight_hh_l0": ("fixed", 1, 1)}),
        (
            lambda w: nn.LSTM(w, w, 2),
            first,
            {"part.weight_hh_l1": ("hidden", 4, 4), "part.bias_ih_l0": ("vector", 1, 4)},
        ),
        (
            lambda w: nn.TransformerEncoderLayer(w, w // 4, 2 * w),
            None,
            {"part.self_attn.in_proj_weight": ("hidden", 4, 4)},
        ),
        (lambda w: nn.EmbeddingBag(3, w), lambda p, h: h + p(torch.tensor([[0, 2]])), {"part.weight": ("input", 1, 4)}),
        (lambda w: bare(w, 3), lambda p, h: h @ p, {"part": ("output", 4, 1)}),
        (lambda w: bare(3, w), lambda p, h: h[..., :3] @ p, {"part": ("input", 1, 4)}),
        (lambda w: bare(w + 8, w), lambda p, h: h @ p.double().T.float(), {"part": ("hidden", 4, 2.5)}),
        (lambda w: bare(w // 2, 2, 3), lambda p, h: h @ p.flatten(0, 1), {"part": ("output", 4, 1)}),
        (lambda w: bare(2, w, w + 8), lambda p, h: h @ p[torch.tensor(1)], {"part": ("hidden", 4, 2.5)}),
        (lambda w: bare(2, w, 3), lambda p, h: torch.einsum("...d,edk->...k", h, p), {"part": ("output", 4, 1)}),
        (
            lambda w: bare(1, 1, w),
            lambda p, h: torch.cat([p.expand(2, 1, -1), h[:, 1:]], 1),
            {"part": ("vector", 1, 4)},
        ),
    ],
)
def test_each_layout_is_known_without_a_note(make, use, expected):
    mup = learner_of(lambda hp: Around(hp.width, make(hp.width), *filter(None, [use])), 32).mup
    assert expected.items() <= fans(mup).items()
    assert not mup.notes


def test_gpt2_and_llama_get_their_roles():
    import transformers as hf

    def gpt2(hp):
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=VOCABULARY, n_embd=hp.width, n_inner=hp.inner, n_layer=1, n_head=hp.width // 4)
        )

    mup = learner_of(gpt2, {"width": 32, "inner": 32}, {"width": 8, "inner": 16}).mup
    assert fans(mup)["transformer.h.0.mlp.c_fc.weight"] == ("hidden", 4, 2)
    assert fans(mup)["transformer.wte.weight"] == ("input", 1, 4)
    carriers = {name: each.multiplier for name, each in mup.tensors.items() if each.multiplier != 1}
    assert carriers == {"transformer.ln_f.weight": 4, "transformer.ln_f.bias": 4}
    assert not mup.notes

    def llama(hp):
        sizes = {"hidden_size": hp.width, "intermediate_size": hp.width + 8, "num_attention_heads": 2}
        return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes))

    mup = learner_of(llama, 32).mup
    assert fans(mup)["model.layers.0.mlp.down_proj.weight"] == ("hidden", 2.5, 4)
    assert fans(mup)["lm_head.weight"] == ("output", 4, 1)
    assert list(mup.notes) == ["mup_attention"]


def by_hand(power):
    return lambda part, h: (part(h) @ h.mT / h.shape[-1] ** power).softmax(-1) @ h


@pytest.mark.parametrize(
    ("build", "topics"),
    [
        (mlp, []),
        (lambda hp: Transformer(hp.width), []),
        (lambda hp: Transformer(hp.width, heads=2), ["mup_attention"]),
        (lambda hp: Transformer(hp.width, heads=2, scale=lambda size: 2 / size), []),
        (lambda hp: Around(hp.width, nn.TransformerEncoderLayer(hp.width, 2, 8)), ["mup_attention"]),
        (lambda hp: Around(hp.width, nn.Linear(hp.width, hp.width), by_hand(0.5)), ["mup_attention"]),
        (lambda hp: Around(hp.width, nn.Linear(hp.width, hp.width), by_hand(1)), []),
        (
            lambda hp: Around(hp.width, nn.Linear(hp.width, hp.width), lambda p, h: p(h) / hp.width**0.5),
            ["mup_factors"],
        ),
        (lambda hp: Around(hp.width, nn.utils.parametrizations.weight_norm(nn.Linear(hp.width, 3))), ["mup_roles"]),
        (lambda hp: nn.Sequential(mlp(hp), nn.Linear(3, 3)), ["mup_forward"]),
    ],
)
def test_it_says_what_it_cannot_see_at_any_width(build, topics):
    assert [list(learner_of(build, width).mup.notes) for width in (8, 32)] == [topics, topics]


def test_heads_that_do_not_keep_up_with_the_width_are_noticed():
    task = Tokens(lambda hp: Transformer(hp.width, heads=hp.heads))
    base = {"width": 8, "heads": 2}
    assert not learner_of(task, {"width": 32, "heads": 8}, base).mup.notes
    with pytest.warns(UserWarning, match=r"attention scale.*1/sqrt\(size\)"):
        lb.fit(task, {"width": 32, "heads": 2}, epochs=1, mup=base, callbacks=[])


def test_a_readout_that_has_its_factor_already_gets_no_second():
    class Scaled(Transformer):
        def forward(self, inputs):
            return super().forward(inputs) * (8 / self.embed.embedding_dim)

    tied = learner_of(lambda hp: Scaled(hp.width, "linear", final=nn.Identity), 32).mup
    assert {each.multiplier for each in tied.tensors.values()} == {1}
    untied = learner_of(lambda hp: Scaled(hp.width), 32).mup
    assert untied.tensors["head.weight"].adam_rate == 1


def _needs_wide(hp):
    assert hp.width > 8, "too narrow"
    return mlp(hp)


def _pretrained(hp):
    model = mlp(hp)
    model[1].weight.data = torch.arange(4.0 * hp.width**2).sin().view(-1, hp.width)
    return model


def _frozen(hp):
    model = mlp(hp)
    model[-1].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("build", "params", "mup", "message"),
    [
        (mlp, {"width": 32}, {"widht": 8}, 'no parameter "widht". Did you mean "width"'),
        (mlp, {"width": [8, 8]}, BASE, "as in width.0"),
        (mlp, {"width": 32, "other": 8}, {"other": 8}, "no tensor is seen to grow from other=8"),
        (lambda hp: nn.Sequential(*[nn.Linear(2, 2) for _ in range(hp.width)]), 8, BASE, "other layers at width=16"),
        (_needs_wide, 32, BASE, r"cannot be built at the base, width=8 \(AssertionError: too narrow"),
        (lambda hp: nn.LazyLinear(hp.width), 32, BASE, '"weight" is in a lazy layer'),
        (_pretrained, 8, BASE, '"1.weight" has the same values whatever the seed'),
        (_frozen, 8, BASE, '"5.weight" is frozen'),
        (lambda hp: Transformer(hp.width, "linear", final=nn.Identity), 8, BASE, '"embed.weight" is tied'),
    ],
)
def test_what_cannot_be_made_right_is_refused(build, params, mup, message):
    with pytest.raises(lb.InputError, match=message):
        learner_of(build, params, mup)


def test_a_trials_own_fault_is_not_blamed_on_the_base():
    def skipped(hp):
        raise lb.Skip("no")

    with pytest.raises(lb.Skip):
        learner_of(skipped, 32)


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.LBFGS, optim.RAdam])
def test_an_optimizer_without_a_rule_is_refused_by_name(kind):
    with pytest.raises(lb.InputError, match=f"no rule for {kind.__name__}"):
        lb.fit(Tokens(mlp, kind), BASE, epochs=1, mup=BASE)


def test_widths_may_be_nested_defaults_and_have_others_derived_from_them():
    class Shape(BaseModel):
        sizes: list[int] = [32, 3]
        depth: int = 1

    class Nested(Tokens):
        class Params(lb.Params):
            net: Shape = Shape()
            width: int = 0

        def derived_params(self, hp):
            return {"width": hp.net.sizes[0]}

    task = Nested()
    learner = learner_of(task, {"net": {"depth": 2}}, {"net.sizes.0": 8})
    assert fans(learner.mup)["1.weight"] == ("hidden", 4, 4)
    assert task.hp is learner.hp
    assert task.hp.width == 32
    with pytest.raises(lb.InputError, match="derived_params turns width=8 into 32"):
        learner_of(task, {})


def test_a_survey_serves_other_rates_and_widths_but_not_another_model():
    built = []

    def build(hp):
        built.append(hp.width)
        return Transformer(hp.width, hp.get("tie"))

    task = Tokens(build)
    learner_of(task, {"width": 64, "lr": 0.1})
    learner_of(task, {"width": 128, "lr": 0.2}, seed=1)
    assert built == [8, 16, 8, 64, 128]
    assert learner_of(task, {"width": 64, "lr": 0.1, "tie": "linear"}).mup.tensors["final.weight"].multiplier == 8
    assert learner_of(task, {"width": 64, "lr": 0.1, "tie": None}).mup.tensors["final.weight"].multiplier == 1


def test_building_at_other_widths_reads_no_parameter_for_the_task():
    with closing(watch_reads(None, ["params.width", "params.unused"])) as reads:
        learner_of(mlp, {"width": 32, "unused": 1})
        assert reads.unread() == ["params.unused"]


def test_a_frozen_part_that_trials_share_is_left_as_it_was():
    shared = nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.BatchNorm1d(5)).requires_grad_(False)
    before = copy.deepcopy(shared.state_dict())
    learner = learner_of(lambda hp: nn.Sequential(shared, nn.Linear(4, hp.width), nn.Linear(hp.width, VOCABULARY)), 32)
    torch.testing.assert_close(shared.state_dict(), before, rtol=0, atol=0)
    assert shared.training
    assert not learner.mup.notes


def test_a_model_on_the_meta_device_is_rescaled_once_it_has_values():
    class OnMeta(Tokens):
        def model(self, hp):
            with torch.device("meta"):
                return mlp(hp)

        def init_meta_module(self, name, module, hp):
            module.reset_parameters()

    plain, under_mup = (learner_of(OnMeta(), 32, mup).model for mup in (None, BASE))
    torch.testing.assert_close(under_mup[-1].weight, plain[-1].weight / 2)
    torch.testing.assert_close(under_mup[1].bias, plain[1].bias * 2)
