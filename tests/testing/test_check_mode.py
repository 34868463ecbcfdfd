import contextlib
import functools
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode

import modestack as ms
from modestack.testing import check_mode
from modestack.testing._handled_calls import probe_for

RELUS = (torch.relu, Tensor.relu, F.relu)
FAULTS = {
    "broken": "A handler is broken",
    "variant": "A variant or keyword form is missed",
    "lower": "Lower layers are cut off",
    "stack": "The stack is left changed",
    "compile": "Compiled results are unlike eager ones",
    "backward": "Backward fails",
    "checkpoint": "Gradients are wrong under checkpoint",
}


class Plain(TorchFunctionMode):
    """A sound plain mode, for the faulty ones to spoil."""

    handled = RELUS

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in self.handled:
            return self.handle(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def handle(self, func, args, kwargs):
        return func(*args, **kwargs) * 2


class MissesTheMethod(Plain):
    handled = (torch.relu, F.relu)


class MissesARareMethod(Plain):
    handled = (torch.cumsum,)


class MissesTheKeyword(ms.Mode):
    @ms.handles(F.linear)
    def halve(self, call):
        return call.proceed(weight=call.args[1] / 2)


class CutsOffEverything(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


class CutsOffOneFunction(ms.Mode):
    @ms.handles(torch.ones)
    def triple(self, call):
        with ms.suspend_all():
            ones = call.proceed()
        return ones * 3


class LeaksFromItsHandler(ms.Mode):
    @ms.handles(torch.tril)
    def on_cpu(self, call):
        scope = BaseTorchFunctionMode()  # A scope of ours would be closed when the call fails.
        scope.__enter__()
        result = call.proceed()
        scope.__exit__(None, None, None)
        return result


class StaysOnAfterAnException(Plain):
    def __exit__(self, kind, error, traceback):
        if kind is None:
            super().__exit__(kind, error, traceback)


class DiffersWhenCompiled(ms.Mode):
    @ms.handles(torch.relu)
    def double(self, call):
        return call.proceed() * (1 if torch.compiler.is_compiling() else 2)


class FiresAgainInTheGraph(Plain):
    handled = (torch.mm, Tensor.mm, torch.ops.aten.mm.default)


class CountsItsCalls(ms.Mode):
    calls = 0

    @ms.handles(torch.sin)
    def scale(self, call):
        self.calls += 1
        return call.proceed() * self.calls


class WorksOnlyUntilItsExit(Plain):
    factor = 2

    def handle(self, func, args, kwargs):
        return func(*args, **kwargs) * self.factor

    def __exit__(self, *exception):
        self.factor = 1
        super().__exit__(*exception)


class ForgetsToReturn(ms.Mode):
    @ms.handles(F.linear)
    def watch(self, call):
        call.proceed()


class HasATypo(ms.Mode):
    @ms.handles(F.linear)
    def watch(self, call):
        return call.procede()


class CutsOffEmpty(Plain):
    handled = (torch.empty,)

    def handle(self, func, args, kwargs):
        with torch._C.DisableTorchFunction():
            return func(*args, **kwargs)


class ClearsTheDefaultDevice(BaseTorchFunctionMode):
    def __enter__(self):
        torch.set_default_device(None)
        return super().__enter__()


class HasItsOwnGenerator(ms.Mode):
    generator = torch.Generator()

    @ms.handles(F.linear)
    def jitter(self, call):
        return call.proceed() * torch.rand((), generator=self.generator)


class ActsOnlyWithGradients(ms.Mode):
    @ms.handles(torch.sin)
    def double(self, call):
        return call.proceed() * (2 if torch.is_grad_enabled() else 1)


class WritesIntoASavedResult(ms.Mode):
    @ms.handles(F.relu)
    def leak(self, call):
        leak = 0.5 * call["input"].clamp(max=0)
        return call.proceed().add_(leak)


@torch.library.custom_op("modestack_tests::grow", mutates_args=())
def grow(x: Tensor, rate: float, dims: list[int]) -> Tensor:
    return (x * rate).exp().flip(dims)


def _save(ctx, inputs, output):
    ctx.save_for_backward(output)
    _, ctx.rate, ctx.dims = inputs


def _grow_backward(ctx, grad):
    return (grad * ctx.saved_tensors[0] * ctx.rate).flip(ctx.dims), None, None


grow.register_fake(lambda x, rate, dims: torch.empty_like(x))
grow.register_autograd(_grow_backward, setup_context=_save)


def writing_into_the_result_of(func):
    class Writes(ms.Mode):
        @ms.handles(func)
        def double(self, call):
            return call.proceed().mul_(2)

    return Writes


class WritesIntoItsInput(ms.Mode):
    @ms.handles(F.hardswish)
    def clip(self, call):
        call["input"].clamp_(-1, 1)
        return call.proceed()


class HasATypoInARareHandler(ms.Mode):
    @ms.handles(F.pixel_shuffle)
    def watch(self, call):
        return call.procede()


class TwoFaults(MissesTheMethod, StaysOnAfterAnException):
    pass


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("mode", "faults", "named"),
    [
        (MissesTheKeyword, ["variant"], "weight=y"),
        (CutsOffOneFunction, ["lower"], "torch.ones"),
        (LeaksFromItsHandler, ["stack"], "torch.tril"),
        (DiffersWhenCompiled, ["compile"], "relu"),
        (CountsItsCalls, ["checkpoint"], "sin"),
        (TwoFaults, ["variant", "stack"], "2 faults"),
        (WritesIntoASavedResult, ["backward"], "relu"),
        slow(writing_into_the_result_of(grow), ["backward"], "modestack_tests.grow"),
        slow(writing_into_the_result_of(torch.linalg.inv), ["backward"], "inv"),
        slow(writing_into_the_result_of(F.softmin), ["backward"], "F.softmin"),
        slow(WritesIntoItsInput, ["backward"], "F.hardswish"),
        slow(HasATypoInARareHandler, ["broken"], "pixel_shuffle"),
        slow(ForgetsToReturn, ["broken"], "gives None"),
        slow(HasATypo, ["broken"], "procede"),
        slow(CutsOffEmpty, ["lower"], "torch.empty"),
        slow(ClearsTheDefaultDevice, ["lower"], "default device no longer"),
        slow(HasItsOwnGenerator, ["checkpoint"], "F.linear"),
        slow(ActsOnlyWithGradients, ["checkpoint"], "sin"),
        slow(MissesTheMethod, ["variant"], "x.relu()"),
        slow(MissesARareMethod, ["variant"], "x.cumsum"),
        slow(CutsOffEverything, ["lower"], "relu"),
        slow(StaysOnAfterAnException, ["stack"], "exception in the mode's block"),
        slow(FiresAgainInTheGraph, ["compile"], "mm"),
        slow(WorksOnlyUntilItsExit, ["checkpoint"], "after the mode's block"),
    ],
)
def test_each_fault_is_found_and_no_other(mode, faults, named):
    with pytest.raises(AssertionError) as caught:
        check_mode(mode)
    message = str(caught.value)
    assert [fault for fault, sentence in FAULTS.items() if sentence in message] == faults, message
    assert named in message
    assert ms.stack() == ()


class Noisy(ms.Mode):
    @ms.handles(F.linear, torch.add)
    def jitter(self, call):
        result = call.proceed()
        return result + torch.randn_like(result)


class Shortcuts(ms.Mode):
    @ms.handles(F.dropout)
    def keep(self, call):
        return call["input"]

    @ms.handles(torch.exp)
    def refuse(self, call):
        raise ValueError("exp is not allowed here")

    @ms.handles(torch.ones)
    def place(self, call):
        return call.proceed(device="cpu")


class OpensADeviceScope(ms.Mode):
    @ms.handles(torch.ones)
    def place(self, call):
        with ms.device("cpu"):
            return call.proceed()


class Leaky(ms.Mode):
    @ms.handles(F.relu)
    def relu(self, call):
        return call.redirect(lambda input, inplace=False: F.leaky_relu(input, 0.5, inplace))


class DoublesRareFunctions(ms.Mode):
    @ms.handles(
        grow, torch.einsum, F.glu, F.conv_transpose1d, torch.fft.rfft, Tensor.T, Tensor.exp_
    )
    def double(self, call):
        return call.proceed() * 2


@pytest.mark.parametrize(
    "make_mode",
    [
        Plain,
        slow(BaseTorchFunctionMode),
        slow(ms.Mode),
        slow(Leaky),
        slow(DoublesRareFunctions),
        slow(Noisy),
        slow(Shortcuts),
        slow(OpensADeviceScope),
        slow(lambda: ms.device("meta"), id="device"),
        slow(lambda: ms.modes.DefaultDtype(torch.float64), id="DefaultDtype"),
        slow(lambda: ms.modes.Replace({F.relu: F.silu, torch.sum: torch.mean}), id="Replace"),
        slow(ms.modes.MetaInit),
        slow(ms.modes.SkipInit),
        slow(ms.modes.Record),
        slow(ms.modes.CheckFinite),
        slow(ms.modes.Trace),
    ],
)
def test_a_sound_mode_is_not_accused(make_mode, recwarn):
    assert check_mode(make_mode) is None
    assert [str(warning.message) for warning in recwarn] == []


@pytest.mark.slow
def test_a_handled_function_that_it_cannot_call_is_named():
    with pytest.warns(UserWarning, match="could not make up a call of torch.q_scale"):
        check_mode(writing_into_the_result_of(torch.q_scale))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_it_can_call_nearly_every_function_of_torch_nn_functional():
    functions = torch.overrides.get_overridable_functions()[F]
    public = [func for func in functions if not func.__name__.startswith("_")]
    assert sum(probe_for(func) is None for func in public) <= len(public) // 20


def test_the_callers_layers_and_random_state_are_left_alone():
    with ms.device("meta"), ms.modes.Record() as record:
        before = ms.stack(), random.getstate(), torch.get_rng_state()
        with contextlib.suppress(AssertionError):
            check_mode(StaysOnAfterAnException)
        assert (ms.stack(), random.getstate()) == before[:2]
    assert torch.equal(torch.get_rng_state(), before[2])
    assert not record.rows


@pytest.mark.slow
def test_a_mode_that_reads_values_passes_in_silence():
    script = """
import torch, modestack as ms
class Normalise(ms.Mode):
    @ms.handles(torch.relu)
    def scale(self, call):
        return call.proceed() / call["input"].abs().max().item()
ms.testing.check_mode(Normalise)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_mode_under_which_nothing_runs_fails():
    class Broken(ms.Mode):
        def fallback(self, call):
            return call.procede()

    with pytest.raises(AssertionError, match=r"Every call fails.*AttributeError"):
        check_mode(Broken)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [(Plain(), "pass its class"), (3, "pass its class"), (dict, "not a Torch")],
)
def test_it_needs_a_maker_of_modes(wrong, message):
    with pytest.raises(TypeError, match=message):
        check_mode(wrong)


@pytest.mark.slow
def test_it_needs_no_pytest():
    script = "import sys; sys.modules['pytest'] = None; import modestack as ms"
    subprocess.run([sys.executable, "-c", f"{script}; ms.testing.check_mode(ms.Mode)"], check=True)
