"""`materialize`, `Trace`, `Patch` and `CheckFinite` on Hugging Face's models, unmodified."""

import runpy
import warnings
from pathlib import Path

import pytest
import torch

import modestack as ms
from modestack.modes import CheckFinite, MetaInit, Patch, Trace, materialize

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
TOKENS = torch.tensor([[5, 17, 3, 42, 8, 11], [0, 0, 9, 4, 7, 2], [7, 8, 9, 0, 0, 0]])
SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL = {"intermediate_size": 32, "num_key_value_heads": 1}
DECODER = {"decoder_start_token_id": 0}
ARCHITECTURES = {
    "GPT2LMHeadModel": {},
    "BertForMaskedLM": SMALL,
    "LlamaForCausalLM": SMALL | {"tie_word_embeddings": True},
    "MixtralForCausalLM": SMALL | {"experts_implementation": "eager"},
    "BloomForCausalLM": {},
    "T5ForConditionalGeneration": DECODER | {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 2},
}
MORE = {
    "Gemma2ForCausalLM": SMALL | {"head_dim": 8},
    "MistralForCausalLM": SMALL | {"sliding_window": 3},
    "FalconForCausalLM": {"alibi": True},
    "OPTForCausalLM": {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "Mamba2ForCausalLM": {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    "DebertaV2ForMaskedLM": SMALL | {"relative_attention": True, "position_buckets": 4},
    "LongformerForMaskedLM": SMALL | {"attention_window": 4},
    "BartForConditionalGeneration": DECODER | {"decoder_layers": 1, "decoder_attention_heads": 2},
}


def build(transformers, architecture, **options):
    torch.manual_seed(0)
    cls = getattr(transformers, architecture)
    options |= SIZES | (ARCHITECTURES | MORE)[architecture]
    return cls(cls.config_class(**options, bos_token_id=1, eos_token_id=1, pad_token_id=0))


def run(model):
    tokens = TOKENS.to(model.device)
    return model(tokens, attention_mask=(tokens != 0).long(), labels=tokens)


def generate(model, **options):
    tokens = TOKENS[:2].to(model.device)
    options |= {"min_new_tokens": 3, "max_new_tokens": 3}
    return model.eval().generate(tokens, attention_mask=(tokens != 0).long(), **options)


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


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("architecture", ARCHITECTURES | MORE)
def test_a_healthy_model_raises_no_alarm(transformers, architecture, attention):
    model = build(transformers, architecture, attn_implementation=attention)
    optimizer = torch.optim.AdamW(model.parameters())
    with CheckFinite():
        run(model).loss.backward()
        optimizer.step()
        if model.can_generate():
            generate(model, do_sample=True, top_k=5, top_p=0.9)
            generate(model, num_beams=2, no_repeat_ngram_size=2)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_attention_that_overflows_is_named(transformers, ms_device):
    model = build(transformers, "LlamaForCausalLM", attn_implementation="eager")
    attention = model.to(ms_device, torch.float16).model.layers[1].self_attn
    attention.q_proj.weight.data *= 1e4
    attention.k_proj.weight.data *= 1e4
    with pytest.raises(FloatingPointError, match=r"layers\.1\.self_attn:matmul"), CheckFinite():
        run(model)


def test_each_step_of_generate_is_kept(transformers, ms_device):
    model = build(transformers, "LlamaForCausalLM", attn_implementation="eager").to(ms_device)
    with Trace(keep="*.1.self_attn:softmax[0]") as trace:
        steps = generate(model, output_attentions=True, return_dict_in_generate=True).attentions
    kept = trace.history("model.layers.1.self_attn:softmax[0]")
    torch.testing.assert_close(kept, [layers[1] for layers in steps])


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_tools_under_gradient_checkpointing(transformers, ms_device, installed, reentrant):
    def gradients(model, *modes):
        with ms.use(*modes):
            run(model).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    hooked, patched = (build(transformers, "LlamaForCausalLM").to(ms_device) for _ in range(2))
    hooked.model.layers[0].register_forward_hook(lambda module, args, result: result.sin() * 3)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    trace, patch = Trace(keep="*"), Patch({"model.layers.0:add[1]": lambda x: x.sin() * 3})
    torch.testing.assert_close(gradients(patched, CheckFinite(), patch, trace), gradients(hooked))
    assert len(trace.history("model.layers.1.mlp:mul[0]")) == 1


def test_the_example_of_activation_patching(transformers, capsys):
    runpy.run_path(str(EXAMPLES / "activation_patching.py"), run_name="__main__")
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    first, *_, last = ([float(cell) for cell in row[1:]] for row in rows)
    # The prompts agree before the name, and only the last token's residual reaches the logits.
    name = header.index("John") - 1
    assert first[:name] == [0] * name and first[name] > 0.9
    assert last == [0] * (len(last) - 1) + [1]


def test_the_example_of_finding_where_two_runs_part(transformers, capsys):
    runpy.run_path(str(EXAMPLES / "first_difference.py"), run_name="__main__")
    same, other, fixed = capsys.readouterr().out.splitlines()
    assert same.endswith(": None") and fixed.endswith(": None")
    assert other.startswith("The other one: model.rotary_emb:") and "modeling_llama.py:" in other
