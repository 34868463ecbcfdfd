"""What every ready-made mode promises: cache keys, the command line and torch.compile."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from modestack.modes import (
    CheckFinite,
    DefaultDtype,
    MetaInit,
    Patch,
    Record,
    Replace,
    SkipInit,
    Trace,
)


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_them_changes_nothing_in_torch():
    script = """
import sys, torch
from torch.nn.modules import module
def state():
    spaces = torch, torch.Tensor, torch.nn.init, torch.nn.Module, torch.nn.Parameter
    return [dict(vars(s)) for s in spaces], dict(module._global_parameter_registration_hooks)
before = state()
import modestack.modes
assert state() == before and "torch._dynamo" not in sys.modules
"""
    python("-c", script)


@pytest.mark.slow
def test_they_run_an_unmodified_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""import torch
state = torch.get_rng_state()
print(torch.nn.Linear(2, 2).weight.device)
torch.nn.init.xavier_normal_(torch.ones(2, 2))
print(torch.equal(state, torch.get_rng_state()))
try:
    torch.zeros(1) / 0
except FloatingPointError as error:
    print(error)
""")
    names = "MetaInit", "SkipInit", "CheckFinite", "Record"
    done = python("-m", "modestack", "run", *[f"--mode=modestack.modes:{n}" for n in names], script)
    found = f"Tensor.div made NaN from finite inputs, at {script}:7"
    assert done.stdout.splitlines() == ["meta", "True", found]
    assert any("torch.equal" in row and f"{script}:5" in row for row in done.stderr.splitlines())


def test_cache_keys_tell_apart_what_changes_results():
    def keys():
        modes = [DefaultDtype(torch.half), DefaultDtype(torch.double), CheckFinite()]
        modes += [CheckFinite(inf=True), Replace({F.relu: F.elu}), Replace({F.relu: F.silu})]
        modes += [Replace({F.elu: F.silu}), MetaInit(), SkipInit(), Record()]
        modes += [CheckFinite(ignore="*"), Patch({"a": F.elu}), Patch({"b": F.elu}), Trace()]
        return [(isinstance(m, Replace) or type(m), m.cache_key()) for m in modes]

    assert keys() == keys()
    assert len(set(keys())) == len(keys())


@pytest.fixture
def backend():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


SHOWS_LITERALS = torch.__version__ >= "2.13"  # 2.11 compiles torch.tensor without asking modes


def dtypes(x):
    n = torch.arange(x.shape[0])
    made = [torch.ones(2), torch.full((2,), 0.1), torch.arange(0, 1, 0.3)]
    if SHOWS_LITERALS:
        made.append(torch.tensor([[1, 0.1]]))
    return *made, n, n / 3, n * 0.1, n.sqrt(), torch.where(x > 0, 0.1, 0.2), x + 1, x.sin()


def attends(x):
    return ATTENTION(x, x, x, need_weights=False)[0].relu(), F.relu(x, inplace=False)


def no_attention(query, key, value, *options, **named):
    return value


def initialises(x):
    drawn = x.clone().normal_(), x.clone().uniform_(), nn.init.kaiming_uniform_(x.clone())
    sample = torch.distributions.Normal(x, 1.0, validate_args=False).rsample()
    return *drawn, x.clone().mul_(2), (sample != x).all(), x.is_meta


ATTENTION = nn.MultiheadAttention(4, 2)
COMPILED = {
    "DefaultDtype": (lambda: DefaultDtype(torch.float64), dtypes),
    "MetaInit": (MetaInit, attends),
    "Replace": (lambda: Replace({torch.relu: torch.sin}), attends),
    "Replace inside": (lambda: Replace({F.scaled_dot_product_attention: no_attention}), attends),
    "SkipInit": (SkipInit, initialises),
}


@pytest.mark.parametrize("name", COMPILED)
def test_one_whole_graph_gives_eagers_result_and_serves_an_equal_instance(name, backend):
    make, function = COMPILED[name]
    compiled, x = torch.compile(function, backend=backend, fullgraph=True), torch.randn(3, 4)
    for _ in range(2):
        with make():
            actual, expected = compiled(x), function(x)
        torch.testing.assert_close(actual, expected)
    assert backend.frame_count == 1


@pytest.mark.parametrize("name", COMPILED)
def test_they_can_be_made_and_entered_inside_a_compiled_function(name, backend):
    make, function = COMPILED[name]

    def scoped(x):
        with make():
            return function(x)

    x = torch.randn(3, 4)
    torch.testing.assert_close(torch.compile(scoped, backend=backend, fullgraph=True)(x), scoped(x))


@pytest.mark.parametrize(
    "modes",
    [
        [DefaultDtype(torch.float64), DefaultDtype(torch.float16)],
        [Replace({torch.sin: torch.cos}), Replace({torch.sin: torch.neg})],
    ],
)
def test_another_parameter_gets_another_graph(modes, backend):
    def function(x):
        return x.sin(), torch.ones(1)

    compiled, x = torch.compile(function, backend=backend, fullgraph=True), torch.randn(3)
    for mode in modes * 2:
        with mode:
            torch.testing.assert_close(compiled(x), function(x))
    assert backend.frame_count == 2


def test_default_dtype_compiles_whole_with_dynamic_sizes(backend):
    def function(x):
        size = x.shape[0]
        n = torch.arange(size)
        made = torch.full((2,), size), torch.full((2,), size / 2), torch.linspace(0, size, 3)
        return *made, n, n * size, n / size, n > size / 2, torch.tensor([size, 0.5]).double()

    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for size in (3, 5):
        with DefaultDtype(torch.float64):
            actual, expected = compiled(torch.ones(size)), function(torch.ones(size))
        torch.testing.assert_close(actual, expected)


def test_record_and_check_finite_miss_nothing_in_compiled_code(backend):
    @torch.compile(backend=backend)
    def function(x):
        return (x * 3).log() + 3

    x = torch.ones(2)
    with Record() as record:
        results = [function(x) for _ in range(3)]
    torch.testing.assert_close(results, [(x * 3).log() + 3] * 3)
    calls = {name: row.calls for name, row in record.rows.items()}
    if torch.__version__ < "2.13":  # whose compiler makes this call itself, with the modes on
        calls.pop("torch._set_grad_enabled", None)
    assert calls == {"Tensor.mul": 3, "Tensor.log": 3, "Tensor.add": 3}
    with CheckFinite(), pytest.raises(FloatingPointError, match=f"Tensor.log .* at {__file__}"):
        function(-x)
