"""`materialize`, `Trace`, `Patch` and `CheckFinite` on Hugging Face's models, unmodified."""

import warnings

import pytest
import torch

from modestack.modes import MetaInit, materialize

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[5, 17, 3, 42, 8, 11], [0, 0, 9, 4, 7, 2]])
SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "GPT2LMHeadModel": {},
    "BertForMaskedLM": {"intermediate_size": 32},
    "LlamaForCausalLM": {"intermediate_size": 32, "tie_word_embeddings": True},
    "MixtralForCausalLM": {
        "intermediate_size": 32,
        "num_key_value_heads": 1,
        "experts_implementation": "eager",
    },
    "BloomForCausalLM": {},
    "T5ForConditionalGeneration": {"d_ff": 32, "d_kv": 8, "decoder_start_token_id": 0},
}


def build(transformers, architecture, **options):
    cls = getattr(transformers, architecture)
    options |= SIZES | ARCHITECTURES[architecture]
    return cls(cls.config_class(**options, bos_token_id=1, eos_token_id=1, pad_token_id=0))


def run(model):
    tokens = TOKENS.to(model.device)
    return model(tokens, attention_mask=tokens != 0, labels=tokens)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_is_materialized_from_its_file(transformers, architecture, ms_device, tmp_path):
    from safetensors.torch import load_file, save_model

    saved = build(transformers, architecture).eval()
    save_model(saved, tmp_path / "weights")  # This stores a tied weight under one of its names.
    with MetaInit():
        model = build(transformers, architecture).eval()
    with warnings.catch_warnings(action="error"):
        assert materialize(model, load_file(tmp_path / "weights"), device=ms_device) == []
    assert dict(model.named_parameters()).keys() == dict(saved.named_parameters()).keys()
    torch.testing.assert_close(run(model).logits, run(saved.to(ms_device)).logits)
