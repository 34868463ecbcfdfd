"""Builds a large model on meta, then trains a small one under a default device and a mode."""

import torch
import torch.nn.functional as F
from torch import nn

import modestack as ms


class CountLinear(ms.Mode):
    """Counts the multiply-adds of every linear layer."""

    def __init__(self) -> None:
        self.total = 0

    def __repr__(self) -> str:
        return f"CountLinear(total={self.total:,})"

    @ms.handles(F.linear)
    def count(self, call: ms.Call) -> torch.Tensor:
        result = call.proceed()
        self.total += result.numel() * call["weight"].shape[1]
        return result


def main() -> None:
    ms.set_default_device("auto")

    with ms.device("meta"):
        large = nn.Sequential(*[nn.Linear(8192, 8192) for _ in range(100)])
    size = sum(p.numel() for p in large.parameters())
    print(f"Built {size:,} parameters on {large[0].weight.device}, using no memory for them.")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    inputs = torch.randn(256, 2)
    targets = inputs.prod(dim=1, keepdim=True)

    print(f"Training on {ms.get_default_device()}:")
    with CountLinear():
        for step in range(201):
            loss = F.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 50 == 0:
                print(f"  step {step:3}  loss {loss.item():.4f}")
        print(f"The stack:\n{ms.stack()}")


if __name__ == "__main__":
    main()
