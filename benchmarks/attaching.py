"""An attached mode against forward hooks that do the same job, on one thread.

The job is to clamp the result of each linear layer in a model's MLPs. In each round, every setting
runs one forward pass, in a shuffled order. A figure is the median ratio of paired CPU times.
"""

import copy
import random
import statistics
import time

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import modestack as ms

LIMIT = 0.05


class Clamp(ms.Mode):
    @ms.handles(F.linear, torch.addmm)
    def clamp(self, call):
        return call.proceed().clamp(-LIMIT, LIMIT)


def sharing_weights(model):
    """Every setting reads the same memory, so that none has the caches to itself."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def measure(model, rounds):
    settings = {name: sharing_weights(model) for name in ("bare", "hooks", "MLPs", "linears")}
    linears = [
        name
        for name, module in model.named_modules()
        if ".mlp." in name and type(module).__name__ in ("Linear", "Conv1D")
    ]
    for name in linears:
        module = settings["hooks"].get_submodule(name)
        module.register_forward_hook(lambda module, args, result: result.clamp(-LIMIT, LIMIT))
    ms.attach(settings["MLPs"], Clamp(), "*.mlp")
    ms.attach(settings["linears"], Clamp(), linears)

    tokens = torch.arange(16)[None]
    bare, hooked, *attached = [each(tokens).logits for each in settings.values()]
    assert all(torch.equal(each, hooked) for each in attached) and not torch.equal(bare, hooked)

    seconds, shuffler = {name: [] for name in settings}, random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(settings), len(settings)):
            start = time.thread_time()
            settings[name](tokens)
            seconds[name].append(time.thread_time() - start)
    hooks = seconds.pop("hooks")
    pairs = [zip(times, hooks, strict=True) for times in seconds.values()]
    return statistics.median(hooks), [statistics.median(a / b for a, b in pair) for pair in pairs]


@torch.inference_mode()
def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    models = {
        "distilgpt2": (AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), 25),
        "A tiny Llama": (
            LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=4, **sizes)),
            201,
        ),
    }
    print("| Model, 16 tokens | ms with hooks | Bare | Attached to MLPs | To their linear layers |")
    print("|---|---|---|---|---|")
    for name, (model, rounds) in models.items():
        seconds, ratios = measure(model.eval(), rounds)
        print(f"| {name} | {seconds * 1e3:.1f} |", *[f"{ratio:.3f} |" for ratio in ratios])


if __name__ == "__main__":
    main()
