"""What a `Call` says of where it was made: `site`, `module`, `module_name` and `module_locals`."""

import gc
import linecache
import threading
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import modestack as ms
from helpers.sample_modes import PlainScale, Spy


class Addresses(ms.Mode):
    """Notes the address, the module and the source line of each call."""

    def __init__(self):
        self.seen = []

    @ms.handles(torch.sin, torch.cos, nn.functional.linear, torch.tanh)
    def note(self, call):
        counts = {} if call.module is None else call.module_locals
        index = counts[self, call.name] = counts.get((self, call.name), -1) + 1
        file, _, line = call.site.rpartition(":")
        source = linecache.getline(file, int(line)).strip()
        self.seen.append((f"{call.module_name}:{call.name}[{index}]", call.module, source))
        return call.proceed()

    @property
    def addresses(self):
        return [address for address, _, _ in self.seen]


class Runs(nn.Module):
    """A module whose forward is a function of itself and its input."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


def addresses(function):
    with Addresses() as mode:
        function(torch.ones(2))
    return mode.addresses


def test_modules_are_named_from_the_outermost_that_runs():
    block = Runs(lambda self, x: self.fc(x.sin()).sin(), fc=nn.Linear(2, 2))
    model = nn.Sequential(block, nn.Tanh())
    with Addresses() as mode:
        model(torch.ones(2)).cos()
        block(torch.ones(2))
    assert [seen[:2] for seen in mode.seen] == [
        ("0:sin[0]", block),
        ("0.fc:linear[0]", block.fc),
        ("0:sin[1]", block),
        ("1:tanh[0]", model[1]),
        ("None:cos[0]", None),
        (":sin[0]", block),
        ("fc:linear[0]", block.fc),
        (":sin[1]", block),
    ]


def test_each_run_of_a_shared_module_counts_from_zero_under_its_first_name():
    act = nn.Tanh()
    assert addresses(nn.Sequential(act, act)) == ["0:tanh[0]"] * 2


def test_a_module_that_calls_itself_starts_a_new_run():
    model = Runs(lambda self, x: (self(x.sin()[None]) if x.ndim == 1 else x).sin())
    assert addresses(model) == [":sin[0]", ":sin[0]", ":sin[1]"]


def test_calling_forward_directly_is_a_run_and_a_super_call_is_not_another():
    class Child(Runs):
        def forward(self, x):
            return super().forward(x.sin()).sin()

    child = Child(lambda self, x: x.sin())
    model = Runs(lambda self, x: self.child.forward(self.child.forward(x)), child=child)
    assert addresses(model.forward) == [f"child:sin[{i}]" for i in (0, 1, 2)] * 2


def test_hooks_are_part_of_their_modules_run():
    model = nn.Sequential(nn.Tanh())
    model[0].register_forward_hook(lambda module, args, result: result.tanh())
    assert addresses(model) == ["0:tanh[0]", "0:tanh[1]"]


def test_a_module_outside_the_model_is_named_after_its_caller_and_its_class():
    def forward(self, x):
        return nn.Sequential(nn.Tanh(), self.act)(nn.Tanh()(x))

    assert addresses(nn.Sequential(Runs(forward, act=nn.Tanh()))) == [
        "0.<Tanh>:tanh[0]",
        "0.<Sequential>.0:tanh[0]",
        "0.act:tanh[0]",
    ]


def test_names_follow_a_change_to_the_model():
    model = nn.Sequential(nn.Tanh())
    addresses(model)
    model.insert(0, nn.Identity())
    assert addresses(model) == ["1:tanh[0]"]


def test_another_thread_has_its_own_running_module():
    found = []

    def forward(self, x):
        thread = threading.Thread(target=lambda: found.extend(addresses(torch.sin)))
        thread.start()
        thread.join()

    Runs(forward)(None)
    assert found == ["None:sin[0]"]


@pytest.mark.parametrize("above", [list, lambda: [Spy(), PlainScale(), Spy()]])
def test_the_site_is_the_users_line_whatever_layers_lie_between(above):
    x, model = torch.ones(2), nn.Linear(2, 2)
    with Addresses() as mode, ms.use(*above()):
        x.sin()
        model(x)
    assert [source for _, _, source in mode.seen] == ["x.sin()", "model(x)"]


def test_asking_keeps_no_tensor_or_module_alive():
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    references = [weakref.ref(model), weakref.ref(x)]
    gc.disable()
    try:
        with Addresses() as mode:
            model(x)
        del model, x, mode.seen[:]
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["site", "module", "module_name"])
def test_asking_after_the_handler_has_returned_is_an_error(name):
    class Keep(ms.Mode):
        def fallback(self, call):
            return call

    with Keep():
        call = torch.ones(1)
    with pytest.raises(RuntimeError, match="in the handler"):
        getattr(call, name)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("run", [ms.checkpoint, checkpoint])
def test_a_recompute_gets_the_answers_of_its_forward(installed, ms_device, run, reentrant):
    run = partial(run, use_reentrant=reentrant)

    def forward(self, x):
        x = x.sin()
        x = run(lambda x: self.fc(x.sin()).cos(), x)
        x = run(torch.sin, x)
        x = run(self.fc, x)
        return run(self.act.forward, x)

    model = nn.Sequential(Runs(forward, fc=nn.Linear(2, 2), act=nn.Tanh())).to(ms_device)
    with torch.utils.checkpoint.set_checkpoint_early_stop(False), Addresses() as mode:
        loss = model(torch.ones(2, device=ms_device, requires_grad=True)).sum()
    expected = sorted(mode.seen[1:], key=str)
    assert [a for a in mode.addresses if "sin" in a] == [f"0:sin[{i}]" for i in range(3)]
    for _ in range(2):
        mode.seen.clear()
        loss.backward(retain_graph=True)
        assert sorted(mode.seen, key=str) == expected


def test_compiled_code_gets_the_answers_of_eager_code():
    def forward(self, x):
        x = x.sin()
        return self.fc(x).sin()

    model = nn.Sequential(*[Runs(forward, fc=nn.Linear(2, 2)) for _ in range(2)])
    with Addresses() as eager:
        model(torch.ones(2))
    for compiled in (
        torch.compile(model, backend="eager"),
        nn.Sequential(*[torch.compile(layer, backend="eager") for layer in model]),
    ):
        with Addresses() as mode:
            for _ in range(2):
                compiled(torch.ones(2))
        seen = [(address.replace("._orig_mod", ""), *rest) for address, *rest in mode.seen]
        assert seen == eager.seen * 2
        assert not any(address.startswith("_orig_mod") for address in mode.addresses)


def test_the_site_compiles_without_a_graph_break():
    class Line(ms.Mode):
        @ms.handles(torch.sin)
        def line(self, call):
            return call["input"] * int(call.site.rpartition(":")[2])

    def function(x):
        first = x.sin()
        return first - x.sin()

    with Line():
        assert torch.compile(function, fullgraph=True, backend="eager")(torch.ones(1)) == -1
