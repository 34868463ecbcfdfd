"""Finds the layers and tokens that carry a name, by patching one run into another.

python examples/activation_patching.py

Two prompts differ in one name. We run the second, and put back one activation of the first at a
time. The score is how much of the first prompt's answer comes back, from 0 to 1.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from modestack.modes import Patch, Trace

NAME = "distilbert/distilgpt2"
CLEAN, CORRUPTED = "Mary met John. Mary met", "Mary met Tom. Mary met"
ANSWERS = " John", " Tom"
# A block's second `add` is the residual stream after it. No module returns the first.
RESIDUAL = "transformer.h.{}:add[1]"


@torch.no_grad()
def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    right, wrong = (tokenizer.encode(answer)[0] for answer in ANSWERS)

    def preference(prompt: str) -> float:
        logits = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
        return float(logits[right] - logits[wrong])

    with Trace(keep=RESIDUAL.format("*")) as clean:
        best = preference(CLEAN)
    worst = preference(CORRUPTED)

    def score(address: str, position: int) -> float:
        def restore(residual: torch.Tensor) -> torch.Tensor:
            residual[:, position] = clean[address][:, position]
            return residual

        with Patch({address: restore}):
            return (preference(CORRUPTED) - worst) / (best - worst)

    words = [tokenizer.decode(token).strip() for token in tokenizer.encode(CLEAN)]
    print("layer", *(f"{word:>6}" for word in words))
    for layer in range(model.config.n_layer):
        scores = [score(RESIDUAL.format(layer), position) for position in range(len(words))]
        print(f"{layer:>5}", *(f"{value:6.2f}" for value in scores))


if __name__ == "__main__":
    main()
