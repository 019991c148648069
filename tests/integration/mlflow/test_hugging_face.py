"""Hugging Face datasets and models, built here from a config, and other models that compute their own loss."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import random_split

import latebloom as lb
from support.loop_tasks import fit, same
from support.searches import search_locally

pytestmark = pytest.mark.slow

TOKENS = torch.randint(1, 9, (8, 5), generator=torch.Generator().manual_seed(0))


def tiny(kind):
    import transformers as hf

    if kind == "bert":
        sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
        return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=9, **sizes))
    if kind == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, n_positions=8))
    sizes = {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=9, decoder_start_token_id=0, **sizes))


class OwnLoss(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.embed = nn.Embedding(9, 9)

    def forward(self, input_ids, labels=None):
        logits = self.embed(input_ids)
        if labels is None:
            return logits
        if self.kind == "conditional":
            logits = logits + self.embed(labels)
        loss = F.cross_entropy(logits.transpose(1, 2), labels)
        return {"loss": loss} if self.kind == "loss_alone" else {"loss": loss, "logits": logits}


class Tokens(lb.Task):
    def data(self, split, hp):
        if split == "test":
            return None
        if hp.kind == "bert":
            return [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row[0] % 2} for row in TOKENS]
        return [{"input_ids": row, "labels": row} for row in TOKENS]

    def model(self, hp):
        return tiny(hp.kind) if hp.kind in ("bert", "gpt2", "t5") else OwnLoss(hp.kind)

    def forward(self, model, batch):
        return model(**batch)["loss"].expand(len(batch["labels"]))

    def losses(self, output, batch):
        return {"loss": lb.mean(output)}


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("bert", ["input_ids", "attention_mask"]),
        ("gpt2", ["input_ids"]),
        ("t5", ["input_ids", "decoder_input_ids"]),
        ("loss_alone", ["input_ids"]),
        ("conditional", ["input_ids", "labels"]),
    ],
)
def test_an_exported_model_predicts_without_labels_unless_they_are_an_input(kind, names, tmp_path):
    import mlflow

    search_locally(tmp_path, lb.Sweep(name="s", task=Tokens, params={"kind": kind}, loop={"epochs": 1}))
    signature = json.loads((tmp_path / "s/model/MLmodel").read_text())["signature"]
    assert [spec["name"] for spec in json.loads(signature["inputs"])] == names
    inputs = {name: TOKENS[:2, :4] % 2 if name == "attention_mask" else TOKENS[:2, :4] for name in names}
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    expected = lb.load("s", tmp_path).best.load_model()(**inputs)
    pyfunc = mlflow.pyfunc.load_model(tmp_path / "s/model")
    ways = [arrays, {"labels": TOKENS[:2, :4].numpy(), **arrays}]
    if len(names) == 1:
        ways.append(arrays["input_ids"])
    for given in ways:
        found = pyfunc.predict(given)
        pair = (found, expected) if kind == "loss_alone" else (found["logits"], expected["logits"])
        torch.testing.assert_close(torch.from_numpy(pair[0]), pair[1])


def test_a_pretrained_model_inside_a_wrapper_is_named_until_it_is_set_to_train(tmp_path):
    model = tiny("bert")
    model.save_pretrained(tmp_path)

    class Wrapped(Tokens):
        def model(self, hp):
            bert = type(model).from_pretrained(tmp_path, hidden_dropout_prob=hp.dropout)
            return nn.ModuleDict({"encoder": bert.train() if hp.remedy else bert})

        def forward(self, model, batch):
            return super().forward(model["encoder"], batch)

    def losses(remedy):
        params = [{"kind": "bert", "remedy": remedy, "dropout": dropout} for dropout in (0.0, 0.5)]
        return {fit(Wrapped(), each, epochs=1).metrics["train/loss"] for each in params}

    with pytest.warns(UserWarning, match=r'"encoder" \(BertForSequenceClassification, with dropout and trainable'):
        assert len(losses(remedy=False)) == 1
    assert len(losses(remedy=True)) == 2


def test_a_hugging_face_dataset_is_read_a_batch_at_a_time_and_trains_like_a_list(monkeypatch):
    import datasets

    rows = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist(), "labels": TOKENS.tolist()}).with_format("torch")
    listed = list(rows)
    keys = []
    read = datasets.Dataset.__getitem__
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda self, key: keys.append(key) or read(self, key))

    class Split(Tokens):
        def __init__(self, rows):
            self.rows = rows

        def data(self, split, hp):
            return random_split(self.rows, [6, 2])[split == "val"]

    same(*(fit(Split(data), {"kind": "own", "batch_size": 4}, epochs=2).best_weights for data in (rows, listed)))
    assert keys and all(isinstance(key, list) for key in keys)


def test_a_tokenizers_output_reaches_the_device():
    from transformers import BatchEncoding

    from latebloom.training.batches import collated, moved

    batch = moved(collated([BatchEncoding({"input_ids": row}) for row in TOKENS]), torch.device("meta"))
    assert (batch.input_ids.is_meta, batch.input_ids.shape) == (True, TOKENS.shape)
