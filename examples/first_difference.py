"""Finds where two runs of a tiny Llama part.

python examples/first_difference.py

The second model has been through `.half().float()`, and has had its weights loaded again. Its
`state_dict` equals the first one's, but its logits do not.
"""

import copy
import pickle

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from modestack.modes import Trace


def traced(model: torch.nn.Module) -> Trace:
    with torch.no_grad(), Trace() as trace:
        model(torch.arange(32)[None])
    return trace


def main() -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    good = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)).eval()
    bad = copy.deepcopy(good).half().float()
    bad.load_state_dict(good.state_dict())

    # The reference could as well have been saved on another machine.
    reference = pickle.loads(pickle.dumps(traced(good)))
    print("The same model:", traced(good).first_difference(reference))
    print("The other one:", traced(bad).first_difference(reference))

    # That call reads the rotary frequencies, a buffer that no state dict holds.
    bad.model.rotary_emb = good.model.rotary_emb
    print("With that buffer restored:", traced(bad).first_difference(reference))


if __name__ == "__main__":
    main()
