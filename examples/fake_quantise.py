"""Trains a tiny Llama with 4-bit weights in its MLPs, under gradient checkpointing.

The model is unmodified. It is compared with one whose layers were replaced by hand.

python examples/fake_quantise.py
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import modestack as ms


def fake_quantise(weight: Tensor, bits: int) -> Tensor:
    """Rounds each row to a grid. Gradients pass straight through."""
    step = weight.abs().amax(dim=1, keepdim=True) / (2 ** (bits - 1) - 1)
    return weight + ((weight / step).round() * step - weight).detach()


class FakeQuantise(ms.Mode):
    def __init__(self, bits: int) -> None:
        self.bits = bits

    @ms.handles(F.linear)
    def linear(self, call: ms.Call) -> Tensor:
        return call.proceed(weight=fake_quantise(call["weight"], self.bits))


class QuantisedLinear(nn.Module):
    """The hand-written version."""

    def __init__(self, linear: nn.Linear, bits: int) -> None:
        super().__init__()
        self.weight, self.bias, self.bits = linear.weight, linear.bias, bits

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, fake_quantise(self.weight, self.bits), self.bias)


def train(model: nn.Module, tokens: Tensor) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(4):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
    plain, by_hand = copy.deepcopy(model), copy.deepcopy(model)
    for layer in by_hand.model.layers:
        for name in ("gate_proj", "up_proj", "down_proj"):
            setattr(layer.mlp, name, QuantisedLinear(getattr(layer.mlp, name), bits=4))

    model.gradient_checkpointing_enable()
    handle = ms.attach(model, FakeQuantise(bits=4), where="model.layers.*.mlp")

    tokens = torch.randint(64, (2, 16))
    for name, trained in {"attached": model, "by hand": by_hand, "unquantised": plain}.items():
        print(f"{name:>12}:", *[f"{loss:.6f}" for loss in train(trained, tokens)])
    handle.remove()
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict(), rtol=0, atol=0)
    print("The trained weights equal those of the hand-written version.")


if __name__ == "__main__":
    main()
