"""Hugging Face's transformers, unmodified."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import BaseTorchFunctionMode

import modestack as ms
from modestack.modes import CheckFinite, DefaultDtype, MetaInit, Record, Replace, SkipInit

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[5, 17, 3, 42, 8, 11]])
ARCHITECTURES = ["GPT2LMHeadModel", "BertForMaskedLM", "LlamaForCausalLM"]


def build(transformers, architecture):
    cls = getattr(transformers, architecture)
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return cls(cls.config_class(**sizes, intermediate_size=32, bos_token_id=0, eos_token_id=0))


def test_distilgpt2_generates_the_same_tokens_with_a_default_and_modes(transformers, request):
    def generate():
        name = "distilbert/distilgpt2"
        prompt = transformers.AutoTokenizer.from_pretrained(name)("Once upon", return_tensors="pt")
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        torch.manual_seed(0)
        return [
            model.generate(**prompt, max_new_tokens=8, do_sample=sample).tolist()
            for sample in (False, True)
        ]

    expected, attended = generate(), []

    def attention(*args, **kwargs):
        attended.append(None)
        return F.scaled_dot_product_attention(*args, **kwargs)

    request.getfixturevalue("installed")
    torch.set_default_device("cpu")
    request.addfinalizer(lambda: torch.set_default_device(None))
    replace = Replace({F.scaled_dot_product_attention: attention})
    with SkipInit(), BaseTorchFunctionMode(), replace, Record() as record, CheckFinite():
        layers = ms.stack()
        assert generate() == expected
        assert ms.stack() == layers
    assert len(attended) == record.rows["F.scaled_dot_product_attention"].calls == 2 * 8 * 6


class Amplify(ms.Mode):
    @ms.handles(F.linear, torch.addmm)
    def triple(self, call):
        return call.proceed() * 3


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradient_checkpointing_changes_no_gradient_under_a_mode(
    transformers, architecture, reentrant, backward_inside, ms_device
):
    def gradients(model, *modes):
        torch.manual_seed(0)
        with ms.device(ms_device), ms.use(*modes):
            loss = model(tokens, labels=tokens, use_cache=False).loss
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        return {name: p.grad for name, p in model.named_parameters()}

    plain, tokens = build(transformers, architecture).train().to(ms_device), TOKENS.to(ms_device)
    checkpointed, untouched = copy.deepcopy(plain), copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = gradients(plain, Amplify())
    torch.testing.assert_close(gradients(checkpointed, Amplify()), expected)
    with pytest.raises(AssertionError):  # so the mode does matter
        torch.testing.assert_close(gradients(untouched), expected)


@pytest.mark.parametrize("mode", [MetaInit, SkipInit])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_building_without_weights_then_loading_gives_the_same_logits(
    transformers, architecture, mode, either
):
    saved = build(transformers, architecture).eval()
    state = torch.get_rng_state()
    with mode():
        model = build(transformers, architecture).eval()
    assert torch.equal(torch.get_rng_state(), state)
    assert {p.is_meta for p in model.parameters()} == {mode is MetaInit}
    assert not any(buffer.is_meta for buffer in model.buffers())
    assert dict(model.named_parameters()).keys() == dict(saved.named_parameters()).keys()  # ties
    model.load_state_dict(saved.state_dict(), assign=mode is MetaInit)
    assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_default_dtype_builds_the_model_that_torchs_own_default_does(transformers, architecture):
    def tensors():
        torch.manual_seed(0)
        model = build(transformers, architecture)
        return dict(model.named_parameters()), dict(model.named_buffers())

    with DefaultDtype(torch.float64):
        actual = tensors()
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(actual, tensors(), rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
