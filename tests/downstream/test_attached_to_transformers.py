"""`attach` on Hugging Face's models, against layers that do the mode's job by themselves."""

import copy
import io
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import modestack as ms

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[5, 17, 3, 42, 8, 11]])
SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
# Each architecture, the name of its second layer, and that of a module around its checkpoints.
PARTS = {
    "LlamaForCausalLM": ("model.layers.1", "model"),
    "GPT2LMHeadModel": ("transformer.h.1", "transformer"),
    "BertForMaskedLM": ("bert.encoder.layer.1", "bert.encoder"),
    "T5ForConditionalGeneration": ("encoder.block.1", "encoder"),
}


class Amplify(ms.Mode):
    def __init__(self):
        self.seen = []

    @ms.handles(F.linear, torch.addmm)
    def double(self, call):
        if not torch.compiler.is_compiling():
            self.seen.append((call.module_name, call.site))
        return call.proceed() * 2


def build(transformers, architecture):
    torch.manual_seed(0)
    cls, options = getattr(transformers, architecture), {"bos_token_id": 0, "eos_token_id": 0}
    if architecture.startswith("T5"):
        options = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    return cls(cls.config_class(**SIZES, intermediate_size=32, **options))


def by_hooks(model, name):
    model = copy.deepcopy(model)
    for module in model.get_submodule(name).modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            module.register_forward_hook(lambda module, args, result: result * 2)
    return model


def gradients(model, device="cpu"):
    torch.manual_seed(1)
    model.zero_grad()
    loss = model(TOKENS.to(device), labels=TOKENS.to(device), use_cache=False).loss
    loss.backward()
    return [loss, *[parameter.grad for parameter in model.parameters()]]


def test_the_example_of_fake_quantisation_equals_its_hand_written_version(transformers, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/fake_quantise.py"))["main"]()
    attached, by_hand, plain = [x.split(":")[1] for x in capsys.readouterr().out.splitlines()[:3]]
    assert attached == by_hand != plain


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("architecture", PARTS)
def test_gradients_and_names_under_checkpointing(
    transformers, either, ms_device, architecture, reentrant
):
    plain = build(transformers, architecture).to(ms_device)
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for name in PARTS[architecture]:
        with ms.attach(model, mode := Amplify(), name):
            assert_close(gradients(model, ms_device), gradients(by_hooks(plain, name), ms_device))
            recomputed, mode.seen = mode.seen, []
            with torch.no_grad():
                model(TOKENS.to(ms_device), labels=TOKENS.to(ms_device), use_cache=False)
        assert set(recomputed) == set(mode.seen) and len(recomputed) > len(mode.seen)
        assert all(module.startswith(name) for module, _ in recomputed)


@pytest.mark.parametrize("architecture", PARTS)
def test_a_copy_generates_as_the_hand_made_model_does(transformers, architecture):
    def scores(model):
        options = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 3}
        if not model.can_generate():
            return model(TOKENS).logits
        return model.generate(TOKENS, max_new_tokens=3, **options).logits

    model, file = build(transformers, architecture).eval(), io.BytesIO()
    expected = scores(by_hooks(model, ""))
    both = model, ms.attach(model, Amplify())
    torch.save(both, file)
    file.seek(0)
    for copied, handle in (both, copy.deepcopy(both), torch.load(file, weights_only=False)):
        with handle:
            assert_close(scores(copied), expected)


@pytest.mark.parametrize(
    ("architecture", "where", "checkpointing"),
    [("LlamaForCausalLM", None, False), ("GPT2LMHeadModel", "transformer.h.1", True)],
)
def test_a_model_compiles_whole(transformers, architecture, where, checkpointing):
    torch.compiler.reset()
    model = build(transformers, architecture)
    model.loss_type = "ForCausalLM"  # Otherwise GPT-2 logs a warning, which breaks the graph.
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    expected = gradients(by_hooks(model, where or ""))
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with ms.attach(model, Amplify(), where):
        assert_close(gradients(torch.compile(model, fullgraph=True, backend="aot_eager")), expected)
