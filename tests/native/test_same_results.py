"""Calls that are not simple give the same results, errors and notes with the gates as without."""

import gc
import operator
import threading
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import modestack as ms
from helpers.native import hops, idle_stack, off_and_on, outcome
from helpers.sample_modes import Idle, PlainSpy, Scale, Spy, lands_on, raw_stack

BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
BINARY += ["and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge", "contains", "getitem"]
UNARY = [operator.neg, operator.invert, operator.index, abs, bool, int, float, complex, len, list]


def values(result):
    return (result.tolist(), result.dtype) if isinstance(result, Tensor) else repr(result)


def operator_calls(device):
    def operands():
        tensors = [torch.tensor(data, device=device) for data in ([1, 2], [1.5, 2.0], 1)]
        return [*tensors, 2, 0.5, True, None, "a", [1], (0,)]

    in_place = [f"i{name.rstrip('_')}" for name in BINARY]
    for name in (*BINARY, *COMPARISONS, *in_place):
        for index in range(len(operands())):
            for order in (1, -1):
                pair = (operands()[0], operands()[index])[::order]
                yield name, index, order, values(outcome(getattr(operator, name), *pair))
                yield [values(operand) for operand in pair]
    for function in UNARY:
        yield [values(outcome(function, x)) for x in operands()[:3]]


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_reflected_and_in_place_operators(ms_device):
    without, gated = off_and_on(lambda: list(operator_calls(ms_device)), ms_device)
    assert isinstance(gated, list) and gated == without


@pytest.mark.parametrize(
    "call, handled",
    [
        (lambda x: x + 1, torch.add),
        (lambda x: 1 + x, torch.add),
        (lambda x: operator.iadd(x, 1), Tensor.add_),
        (lambda x: 2 * x, torch.mul),
        (lambda x: x / 2, torch.div),
        (lambda x: x @ x, torch.matmul),
        (lambda x: x < 1, torch.lt),
        (lambda x: x.nelement(), Tensor.numel),
        (lambda x: x.shape, Tensor.shape),
        (lambda x: x.view(*[2]), Tensor.view),
        (lambda x: F.relu(x), torch.relu),
    ],
)
def test_a_handler_takes_a_spelling_that_has_another_name(call, handled):
    class Takes(ms.Mode):
        @ms.handles(handled)
        def take(self, call):
            return "taken"

    x = torch.ones(2)
    with idle_stack(True):
        assert hops(lambda: call(x)) == 0
        with Takes(), Idle():
            assert [call(x) for _ in range(100)] == ["taken"] * 100


def test_a_loop_that_the_interpreter_has_specialised_still_meets_the_gates():
    x = torch.ones(2, requires_grad=True)

    def loop():
        for _ in range(200):
            x.dim(), x.size(0), x.shape, x[0], x + x, torch.empty(1), F.max_pool1d(x[None], 1)
            x.grad = None

    with idle_stack(True):
        assert hops(loop) == 0
    with idle_stack(False):
        assert hops(loop) > 1000


def test_properties_and_items():
    def use():
        x = torch.arange(6.0).view(2, 3).clone()
        x[0, 1:] = 7
        x[x > 6] = torch.tensor(1.0)
        x.requires_grad = True
        x.grad = torch.ones(2, 3)
        x.data = x.data * 2
        found = [x.T, x.grad, x.shape, x.is_leaf, x[..., None, [0, 2]]]
        del x.grad
        failures = [
            outcome(setattr, x, "shape", 1),
            outcome(setattr, x, "grad", torch.ones(1)),
            outcome(setattr, x, "requires_grad", "a"),
            outcome(delattr, x, "data"),
            outcome(operator.delitem, x, 0),
            outcome(getattr, x, "imag"),
        ]
        return [*map(values, found), x.grad, *failures]

    without, gated = off_and_on(use)
    assert isinstance(gated, list) and gated == without


FAILING = {
    "kernel": lambda: torch.ones(2) + torch.ones(3),
    "index": lambda: torch.ones(2)[5],
    "parser": lambda: torch.ones(2).add(1, 2, 3),
    "python": lambda: F.dropout(torch.ones(2), p=3.0),
    "factory": lambda: torch.empty(-1),
    "factory with a device": lambda: torch.empty(-1, device="cpu"),
    "factory's parser": lambda: torch.empty("a"),
    "factory's keyword": lambda: torch.empty(1, colour=1),
    "factory's option": lambda: torch.empty(1, pin_memory=torch.ones(2)),
    "mismatch": lambda: torch.cat([torch.ones(2), torch.ones(2, device="cpu"), torch.ones(1, 1)]),
    "backward": lambda: torch.ones(2).backward(),
}


def failing_call(name):
    # A call that the parser refuses reaches no mode, so these two are what opens its gate.
    torch.empty(1).add(1)
    FAILING[name]()


@pytest.mark.parametrize("name", FAILING)
def test_errors_and_their_notes(name, ms_device):
    def fail():
        before = raw_stack()
        return outcome(failing_call, name), raw_stack() == before

    without, gated = off_and_on(fail, ms_device)
    assert issubclass(gated[0][0], Exception) and gated[1]
    assert gated == without


@pytest.mark.parametrize("name", FAILING)
def test_an_error_that_has_been_caught_keeps_no_tensor_alive(name, ms_device):
    """A program that runs out of memory tries again at once, before the collector has run."""

    def forward(activation):
        failing_call(name)

    def is_freed():
        activation = torch.ones(1)
        reference = weakref.ref(activation)
        outcome(forward, activation)
        del activation
        return reference() is None

    gc.disable()
    try:
        assert off_and_on(is_freed, ms_device) == [True, True]
    finally:
        gc.enable()


def test_an_error_in_a_factory_keeps_the_frames_in_which_it_arose():
    class Refuses(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise ValueError

    def frames():
        with pytest.raises(ValueError) as caught, Refuses():
            torch.empty(1)
        return [entry.name for entry in caught.traceback if "modestack" not in entry.path.parts]

    without, gated = off_and_on(frames)
    assert gated == without and gated[-1] == "__torch_dispatch__"


def test_a_mismatch_gets_the_note_about_the_default():
    without, gated = off_and_on(lambda: torch.ones(2, device="cpu") * torch.ones(2), "meta")
    assert gated == without and "the default device here is 'meta'" in gated[2][0]


def test_factories_in_nested_scopes(ms_device):
    def make():
        generator, out = torch.Generator("cpu").manual_seed(0), torch.empty(2, device="cpu")
        yield from (torch.ones(1), torch.ones(1, device=None), torch.ones(1, device="cpu"))
        yield from (torch.tensor([1]), torch.rand(2, generator=generator), torch.ones(2, out=out))
        yield torch.zeros_like(out)

    def nest():
        found = [*make()]
        with torch.device("meta"):
            found += make()
            with torch.device("cpu"), Idle():
                found += make()
            with ms.device(ms_device):
                found += make()
        with ms.device("meta"), Scale():
            found += make()
        return [(x.device, None if x.is_meta else x.tolist()) for x in found]

    without, gated = off_and_on(nest, ms_device)
    assert gated == without and gated[0][0] == ms_device and gated[7][0].type == "meta"


def test_an_optimizer_keeps_its_step_counts_on_the_host(ms_device):
    def train():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer, devices = torch.optim.NAdam(model.parameters()), []
        for _ in range(2):
            loss = model(torch.ones(2)).sum()
            loss.register_hook(lambda grad: devices.append((lands_on(), len(raw_stack()))))
            loss.backward()
            optimizer.step()
        state = {key: value.device.type for key, value in optimizer.state[model.bias].items()}
        return model.weight.tolist(), state, devices

    without, gated = off_and_on(train, ms_device)
    assert gated == without and gated[1]["step"] == "cpu" and gated[2][0][0] == ms_device.type


def inside_calls(probe):
    """Runs `probe` wherever torch may run Python code in the middle of a call."""

    class Index:
        def __index__(self):
            probe()
            return 1

    class Probing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            probe()
            return func(*args, **(kwargs or {}))

    x = torch.ones(1, device="cpu", requires_grad=True)
    x.view(Index()), x[Index() :], torch.empty(Index())
    x.detach().apply_(lambda value: probe() or value)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: probe() or t, lambda t: t):
        x * x, F.relu(x)
    with Probing():
        x.sin(), x[0], x.data, F.relu(x), torch.empty(1), x.detach().set_()


def test_code_that_runs_inside_a_call_finds_the_same_stack():
    def look():
        found = []

        def probe():
            with ms.device("cpu"), Scale():  # Opening a scope must not take the rest for lost.
                value = torch.ones(1).item()
            found.append((len(raw_stack()), lands_on(), value, len(ms.stack())))

        inside_calls(probe)
        ms.check()
        return found

    without, gated = off_and_on(look, "meta")
    assert gated == without and {sight[:2] for sight in gated} >= {(0, "cpu"), (2, "meta")}


@pytest.mark.parametrize("change", ["default", "enable", "leave"])
def test_a_change_to_the_stack_inside_a_call_has_the_same_effect(change):
    def run():
        x = torch.ones(1, device="cpu", requires_grad=True)
        scope, mode = ms.device("xpu"), Scale()
        action = {
            "default": lambda: ms.set_default_device("cpu"),
            "enable": lambda: ms.enable(mode),
            "leave": lambda: scope.__exit__(None, None, None),
        }[change]
        scope.__enter__()
        x.exp()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (action(), t)[1], lambda t: t):
            result = values(outcome(x.exp))
        if change != "leave":
            scope.__exit__(None, None, None)
        return lands_on(), torch.ones(1, device="cpu").item(), len(ms.stack()), result

    def on_a_thread(native):
        """An enabled mode ends with its thread."""
        with idle_stack(native, "meta"):
            found.append(run())

    found = []
    for native in (False, True):
        thread = threading.Thread(target=on_a_thread, args=[native])
        thread.start()
        thread.join()
    without, gated = found
    assert gated == without and gated[0] == "meta"


def test_a_handler_of_index_sees_a_tensor_being_parsed_as_a_size():
    class Counts(ms.Mode):
        count = 0

        @ms.handles(Tensor.__index__)
        def index(self, call):
            self.count += 1
            return call.proceed()

    def run():
        with Counts() as mode:
            for _ in range(3):
                torch.ones(2).view(torch.tensor(2)), torch.ones(2)[: torch.tensor(1)]
        return mode.count

    without, gated = off_and_on(run)
    assert gated == without and isinstance(gated, int)


def test_a_method_that_a_program_has_rebound_is_still_called():
    def run():
        x = torch.ones(1)
        x + x
        with patch.object(Tensor, "add", lambda a, b: "rebound"):
            return x + x

    assert off_and_on(run) == ["rebound"] * 2


def test_a_handler_that_is_added_later_is_found():
    class Grows(ms.Mode):
        pass

    x = torch.ones(1)
    with idle_stack(True), Grows():
        assert hops(lambda: x * x) == 0
        Grows.multiply = ms.handles(torch.mul)(lambda self, call: "taken")
        assert x * x == "taken"


@pytest.mark.parametrize("spy", [Spy, PlainSpy])
def test_disabling_torch_function_and_other_threads_are_respected(spy):
    def run():
        found = []
        for scope in (torch._C.DisableTorchFunction, torch._C.DisableTorchFunctionSubclass):
            with scope():
                found.append(lands_on())
                with spy() as mode:
                    found += lands_on(), len(mode.seen)
        if hasattr(torch.overrides, "redispatch_function"):
            found.append(torch.overrides.redispatch_function(torch.empty, (), (1,), {}).device.type)
        thread = threading.Thread(target=lambda: found.append(lands_on()))
        thread.start()
        thread.join()
        return found

    without, gated = off_and_on(run, "meta")
    assert gated == without and gated[0] == gated[-1] == "cpu" and gated[3] == "meta"
