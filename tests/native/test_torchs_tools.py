"""Torch's tracers, compilers and serialisers work with the gates on. The answer is bare torch's."""

import copy
import io
import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import modestack as ms
from helpers.native import hops, idle_stack
from helpers.sample_modes import Idle
from modestack._torch.dynamo import skip_own_frame


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.activation = torch.tanh

    def forward(self, x):
        y = F.layer_norm(F.relu(self.linear(x)), [4]) + torch.ones(4)
        return F.softmax(1 - self.activation(y).view(x.shape), dim=-1)[..., 1:] ** 2


def pickled(model, x):
    buffer = io.BytesIO()
    torch.save(pickle.loads(pickle.dumps(copy.deepcopy(model))), buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


TOOLS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: torch.fx.experimental.proxy_tensor.make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "vmap": lambda model, x: torch.vmap(model),
    "pickle": pickled,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", TOOLS)
def test_a_transformed_model_gives_the_same_values_and_gradients(tool):
    def run(function):
        y = function(x)
        return y, torch.autograd.grad(y.sum(), x)

    if tool in ("script", "trace") and not hasattr(torch.jit, tool):
        pytest.skip("this torch has no TorchScript")
    model, x = Model(), torch.randn(2, 4, requires_grad=True)
    expected = run(model)
    with idle_stack(True):
        assert hops(lambda: model(x)) == 0
        transformed = TOOLS[tool](model, x)
        assert_close([run(transformed), run(transformed)], [expected] * 2)
    assert_close(run(transformed), expected)


def test_compiled_code_that_looks_into_a_python_function_treats_a_subclass_as_before():
    class Doubling(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result * 2 if func is F.softsign else result

    def function(x):
        return F.softsign(x) + torch.functional.atleast_1d(x)

    def compiled():
        torch.compiler.reset()
        return torch.compile(function, backend="eager", fullgraph=True)(x)

    x = torch.ones(2).as_subclass(Doubling)
    ms.uninstall()
    expected = compiled()
    ms.install(native=True)
    assert_close(compiled(), expected)


@pytest.mark.filterwarnings("ignore")
def test_the_same_code_is_compiled_when_a_call_runs_hooks():
    """A backend need not give eager's numbers: Inductor, for one, draws other random ones."""

    def backend(graph, inputs):
        return lambda *args: [output + 100 for output in graph(*args)]

    @skip_own_frame  # This is what becomes of a function in which the graph has broken for good.
    def step(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t * 1, lambda t: t):
            y = x * x
        y.register_hook(lambda grad: grad * 1)
        y.backward()
        return x.grad.item()

    for native in (False, True):
        torch.compiler.reset()
        ms.install(native=native)
        with Idle():
            compiled = torch.compile(step, backend=backend)
            assert [compiled(torch.tensor(3.0, requires_grad=True)) for _ in range(2)] == [6, 6]
            assert hops(lambda: torch.ones(1)) == (0 if native else 1)


def test_a_gated_function_keeps_its_identity_hash_pickle_and_documentation():
    def facts():
        bound = x.view
        functions = [torch.add, Tensor.add, Tensor.__add__, F.linear, Tensor.shape, F.relu]
        shown = [(id(f), hash(f), repr(f), f.__doc__, f.__name__) for f in functions]
        return shown, bound, hash(bound), pickle.dumps([torch.add, Tensor.add, F.linear, F.relu])

    ms.uninstall()
    x = torch.ones(1)
    before = facts()
    ms.install(native=True)
    assert facts() == before


def test_a_name_that_a_script_imported_from_torch_can_be_pickled():
    """cloudpickle sends a script's function together with the globals that it uses."""
    ms.install(native=True)
    imported = F.handle_torch_function
    while_on = pickle.dumps(imported)
    ms.uninstall()
    for pickled in (while_on, pickle.dumps(imported)):
        assert pickle.loads(pickled) is torch.overrides.handle_torch_function


def test_torchs_list_of_overridable_functions_gains_nothing():
    def listed():
        return torch.overrides._get_overridable_functions.__wrapped__()[0][F]

    ms.uninstall()
    before = listed()
    ms.install(native=True)
    assert listed() == before


@pytest.mark.filterwarnings("ignore")
def test_the_profiler_records_the_same_operators():
    def profile():
        with torch.profiler.profile(with_stack=True) as profiler:
            with torch.profiler.record_function("mine"):
                model(x)
        return [e.name for e in profiler.events() if e.name.startswith(("aten::", "mine"))]

    model, x = Model(), torch.randn(2, 4)
    expected = profile()
    with idle_stack(True):
        assert [profile(), profile()] == [expected] * 2
    assert {"mine", "aten::relu"} <= set(expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_working_gates_and_can_turn_them_off():
    x = torch.ones(1)
    with idle_stack(True, "meta"):
        if (child := os.fork()) == 0:
            try:
                works = torch.empty(1).is_meta and hops(lambda: x + x) == 0
                ms.uninstall()
                os._exit(0 if works and hops(lambda: x + x) == 1 else 1)
            finally:
                os._exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
