"""Torch's fused transformer kernels under a default device, against running with none."""

import pytest
import torch
import torch.nn.functional as F
from sample_modes import PlainSpy, Scale, Spy, lands_on
from torch import nn

import modestack as ms
from modestack._fastpath import SKIPPED
from modestack._spellings import spellings

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.filterwarnings("ignore")]

X = torch.linspace(-1, 1, 48).reshape(2, 3, 8)
PADDING = torch.tensor([[False, False, False], [False, False, True]])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def encoder(layer=nn.TransformerEncoderLayer, **options):
    torch.manual_seed(0)
    return nn.TransformerEncoder(layer(8, 2, 16, batch_first=True, **options), 2).eval()


def test_the_output_is_bit_equal_to_that_with_no_default():
    model = encoder()
    expected = model(X, src_key_padding_mask=PADDING)
    assert not expected[1, 2].any()  # only the fast path zeroes the padding
    ms.set_default_device("cpu")
    with Scale(), torch.device("cpu"):
        assert torch.equal(model(X, src_key_padding_mask=PADDING), expected)
        assert torch.overrides.has_torch_function((X,))


def test_nested_tensors_are_accepted():
    layer, nested = encoder().layers[0], torch.nested.nested_tensor([X[0], X[1, :2]])
    expected = layer(nested), layer.self_attn(nested, nested, nested)[0]
    with ms.device("cpu"):
        results = layer(nested), layer.self_attn(nested, nested, nested)[0]
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result.to_padded_tensor(0), wanted.to_padded_tensor(0))


@pytest.mark.parametrize("where", ["hook", "subclass", "activation"])
def test_users_code_inside_still_sees_the_default(where):
    class Layer(nn.TransformerEncoderLayer):
        def forward(self, *args, **kwargs):
            seen.append(lands_on())
            return super().forward(*args, **kwargs)

    seen = []
    if where == "activation":
        model = encoder(activation=lambda x: (seen.append(lands_on()), x)[1])
    else:
        model = encoder(Layer if where == "subclass" else nn.TransformerEncoderLayer)
    if where == "hook":
        model.layers[1].norm1.register_forward_hook(lambda *_: seen.append(lands_on()))
    expected = model(X, src_key_padding_mask=PADDING)
    seen.clear()
    with ms.device("meta"):
        result = model(X, src_key_padding_mask=PADDING)
    assert set(seen) == {"meta"}
    assert torch.equal(result, expected)


def test_a_layer_that_handles_a_skipped_function_still_sees_it():
    class Count(ms.Mode):
        calls = 0

        @ms.handles(F.linear)
        def linear(self, call):
            self.calls += 1
            return call.proceed()

    model = encoder()
    with Count() as ours:
        model(X)
    with PlainSpy() as theirs:
        model(X)
    assert ours.calls == theirs.seen.count(F.linear) == 4


def test_the_list_of_skipped_functions_is_complete():
    causal = nn.Transformer.generate_square_subsequent_mask(3)
    activations = "gelu", nn.ReLU(inplace=True)
    models = encoder(), *(encoder(activation=a, norm_first=True) for a in activations)
    attentions = [
        nn.MultiheadAttention(8, 2, batch_first=True, **options).eval()
        for options in ({}, {"add_bias_kv": True, "add_zero_attn": True}, {"kdim": 4, "vdim": 4})
    ]
    keys = X, X * 2, X[..., :4]
    with Spy(descend=True) as spy:
        for model in models:
            model(X, src_key_padding_mask=PADDING)
            model(X, mask=causal)
        for attention, key in [*zip(attentions, keys, strict=True), (attentions[0], keys[1])]:
            attention(X, key, key, key_padding_mask=PADDING, attn_mask=causal.bool())
            attention(X, key, key)
        attentions[0](X[0], X[0], X[0])
    listed = {spelling for func in SKIPPED for spelling in spellings(func)}
    assert {f for f in spy.seen if f not in listed and f.__name__[:7] != "_nested"} == set()


def test_the_modules_still_script_and_compile():
    model = encoder()
    expected = model(X)
    torch.compiler.reset()
    converters = [lambda model: torch.compile(model, backend="eager", fullgraph=True)]
    if hasattr(torch.jit, "script"):  # gone from torch 2.16
        converters.append(torch.jit.script)
    for convert in converters:
        converted = convert(model)
        with ms.device("cpu"):
            result = converted(X)
        torch.testing.assert_close(result, expected)
