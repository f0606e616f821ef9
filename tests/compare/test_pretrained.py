"""Pretrained MiniLM on a padded batch, against ports that hold its weights."""

import copy

import numpy as np
import paddle
import pytest
import torch
import transformers

import opspec_paddle
import opspec_torch
from opspec_conformance import assert_traces_agree

pytestmark = pytest.mark.slow
NAME = "sentence-transformers/all-MiniLM-L6-v2"
IDS = np.array([[101, 1996, 4248, 2829, 4419, 14523, 102], [101, 1037, 2460, 102, 0, 0, 0]])
INPUTS = (torch.tensor(IDS), torch.tensor(IDS > 0).long())


class Encoder(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, ids, mask):
        return self.bert(ids, attention_mask=mask).last_hidden_state


class Port(paddle.nn.Layer):
    """From Paddle's stock transformer layers."""

    def __init__(self, bert, eps=1e-12):
        super().__init__()
        nn = paddle.nn
        self.tables = nn.LayerList(nn.Embedding(count, 384) for count in (30522, 512, 2))
        self.norm = nn.LayerNorm(384, 1e-12)
        layer = nn.TransformerEncoderLayer(384, 12, 1536, 0.0, "gelu", layer_norm_eps=eps)
        self.encoder = nn.TransformerEncoder(layer, 6)
        given = bert.embeddings
        tables = given.word_embeddings, given.position_embeddings, given.token_type_embeddings
        pairs = [*zip(self.tables, tables, strict=True), (self.norm, given.LayerNorm)]
        for ours, theirs in zip(self.encoder.layers, bert.encoder.layer, strict=True):
            mixer, attention = ours.self_attn, theirs.attention
            pairs += [
                (mixer.q_proj, attention.self.query),
                (mixer.k_proj, attention.self.key),
                (mixer.v_proj, attention.self.value),
                (mixer.out_proj, attention.output.dense),
                (ours.norm1, attention.output.LayerNorm),
                (ours.linear1, theirs.intermediate.dense),
                (ours.linear2, theirs.output.dense),
                (ours.norm2, theirs.output.LayerNorm),
            ]
        for ours, theirs in pairs:
            for name, weight in theirs.state_dict().items():
                array = weight.numpy().T if isinstance(ours, nn.Linear) else weight.numpy()
                getattr(ours, name).set_value(np.ascontiguousarray(array))

    def forward(self, ids, mask):
        words, places, kinds = self.tables
        x = words(ids) + places(paddle.arange(ids.shape[1])) + kinds(paddle.zeros_like(ids))
        return self.encoder(self.norm(x), (mask[:, None, None].astype("float32") - 1) * 1e4)


def recorded(model):
    with opspec_torch.record(model) as trace, torch.no_grad():
        model(*INPUTS)
    return trace


@pytest.fixture(scope="module")
def model():
    try:
        bert = transformers.AutoModel.from_pretrained(NAME, add_pooling_layer=False)
    except OSError:
        pytest.skip(f"{NAME} cannot be downloaded")
    return Encoder(bert).eval()


@pytest.fixture(scope="module")
def original(model):
    return recorded(model)


def test_in_paddle(model, original):
    def ported(**options):
        port = Port(model.bert, **options)
        port.eval()
        with opspec_paddle.record(port) as trace:
            port(*(paddle.to_tensor(x.numpy()) for x in INPUTS))
        return trace

    assert_traces_agree(original, ported())
    message = r"layer\.0\.attention\.output\.LayerNorm .*eps 1e-12 against 1e-05; the same at 11"
    with pytest.raises(AssertionError, match=message):
        assert_traces_agree(original, ported(eps=1e-5))


def test_as_onnx(model, original, tmp_path):
    torch.onnx.export(model, INPUTS, tmp_path / "minilm.onnx", dynamo=False)
    assert_traces_agree(original, tmp_path / "minilm.onnx")


def test_in_bfloat16_with_another_activation(model, original):
    port = copy.deepcopy(model).bfloat16()
    port.bert.encoder.layer[4].intermediate.intermediate_act_fn = torch.nn.GELU("tanh")
    with pytest.raises(AssertionError, match=r"layer\.4\..*: exact GELU against tanh\n") as raised:
        assert_traces_agree(original, recorded(port))
    assert "Later differences" not in str(raised.value)
