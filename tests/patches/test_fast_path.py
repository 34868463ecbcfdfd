"""Torch's fused transformer kernels under a default device, against running with none."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import modestack as ms
from helpers.sample_modes import PlainSpy, Scale, Spy, lands_on
from modestack._functions.variants import variants
from modestack._patches.transformer_fastpath import SKIPPED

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
    listed = {spelling for func in SKIPPED for spelling in variants(func)}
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


class DoublesLinear(ms.Mode):
    descend = True

    @ms.handles(F.linear)
    def linear(self, call):
        return call.proceed() * 2


class PlainDoubles(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is F.linear else result


PARTS = {
    "encoder": lambda: (encoder(), [X]),
    "layer": lambda: (encoder().layers[0], [X]),
    "attention": lambda: (encoder().layers[0].self_attn, [X, X, X]),
    "padded layer": lambda: (encoder().layers[0], [X, None, PADDING]),
}


def compiled(model):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(model, backend=counter, fullgraph=True), counter


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("part", PARTS)
def test_each_module_compiles_by_itself_into_one_graph(part, training):
    model, inputs = PARTS[part]()
    fast, counter = compiled(model.train(training))
    for _ in range(2):
        fast(*inputs)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("make_mode", "installed_too"),
    [(DoublesLinear, False), (DoublesLinear, True), (PlainDoubles, True)],
)
@pytest.mark.parametrize("part", PARTS)
def test_a_compiled_module_takes_the_slow_path_under_a_mode(part, make_mode, installed_too):
    if not installed_too:
        ms.uninstall()
    model, inputs = PARTS[part]()
    fast, counter = compiled(model)
    torch.testing.assert_close(fast(*inputs), model(*inputs))
    with make_mode():
        results = fast(*inputs), model(*inputs)
    torch.testing.assert_close(*results)
    assert counter.frame_count == 2


def test_the_first_thing_compiled_in_a_process_takes_the_slow_path_too():
    code = """if True:
        import torch, modestack as ms
        layer, x = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), torch.randn(2, 3, 4)
        fast = torch.compile(layer.eval(), backend="eager", fullgraph=True)
        with torch.no_grad(), ms.modes.Replace({torch.nn.functional.relu: lambda x, **_: x}):
            torch.testing.assert_close(fast(x), layer(x))
    """
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
