"""Torch's own samples of every operator, under layers that should change nothing."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import modestack as ms
from helpers.sample_modes import Descending, Idle
from modestack._functions.signatures import signatures
from modestack._functions.variants import RENAMED, variants
from modestack._torch.function_bodies import body


@pytest.fixture(scope="module")
def op_db():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


class Rebind(ms.Mode):
    """Reads every argument by name, and passes on what it read for those that were given."""

    def fallback(self, call):
        names = dict.fromkeys(p.name for signature in signatures(call.func) for p in signature)
        values = {name: call[name] for name in names}
        flat = [*values.values()]
        flat += [x for v in flat if isinstance(v, tuple) for x in v]
        flat += [x for v in flat if isinstance(v, dict) for x in v.values()]
        for given in (*call.args, *call.kwargs.values()):
            assert any(given is value for value in flat), f"{call} has an argument with no name"
        return call.proceed(**values)


def run(op, sample):
    given = tree_map_only(torch.Tensor, torch.clone, (sample.input, sample.args, sample.kwargs))
    return lambda: (torch.manual_seed(0), op(given[0], *given[1], **given[2]))[1]


def compare(ops, per_op):
    compared = 0
    for op in ops:
        dtype = next(
            (d for d in (torch.float32, torch.int64, torch.cfloat) if d in op.dtypes), None
        )
        if dtype is None or "empty" in op.name or op.name.startswith(("resize", "as_strided")):
            continue  # these show uninitialised memory
        samples = list(op.sample_inputs("cpu", dtype))
        for sample in random.Random(0).sample(samples, min(per_op, len(samples))):
            try:
                expected = run(op, sample)()
            except Exception:
                continue
            for layer in (Idle(), Descending(), ms.device("cpu"), Rebind()):
                call = run(op, sample)
                with layer:
                    result = call()
                exact = {} if op.name.startswith("linalg.lstsq") else {"rtol": 0, "atol": 0}
                try:
                    torch.testing.assert_close(result, expected, equal_nan=True, **exact)
                except AssertionError as error:
                    pytest.fail(f"{op.name} under {layer}: {error}")
            compared += 1
    return compared


@pytest.mark.filterwarnings("ignore")
def test_a_slice_of_the_samples_is_unchanged(op_db):
    assert compare(random.Random(0).sample(op_db, 150), per_op=3) > 300


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_all_samples_are_unchanged(op_db):
    assert compare(op_db, per_op=10_000) > 10_000


def compile_descending(ops):
    """Each Python function that compiles by itself still does when a mode looks inside it."""

    def compiles(func, sample):
        torch.compiler.reset()
        whole = torch.compile(lambda: func(*args, **kwargs), backend="eager", fullgraph=True)
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        try:
            whole()
        except Exception:
            return False
        return True

    compiled = 0
    for op in ops:
        func = getattr(F, op.name.removeprefix("nn.functional."), None) if "." in op.name else None
        if body(func := func or op.op) is None or torch.float32 not in op.dtypes:
            continue
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float32), 60))
        for sample in samples[:: max(1, len(samples) // 4)]:
            with Descending():
                worked = compiles(func, sample)
            assert worked or not compiles(func, sample), (op.name, sample)
            compiled += worked
    return compiled


@pytest.mark.filterwarnings("ignore")
def test_functions_that_warn_or_have_odd_helpers_compile_under_a_descending_mode(op_db):
    names = ("adaptive_avg_pool2d", "dropout2d", "binary_cross_entropy")
    assert compile_descending(op for op in op_db if op.name.endswith(names)) > 12


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_all_python_functions_compile_under_a_descending_mode(op_db):
    assert compile_descending(op_db) > 300


def test_torchs_aliases_are_variants(op_db):
    # `torch.max(x, y)` is `maximum`, but only in that overload. `mH` is a property.
    partial = {"max", "min", "mH"}
    pairs = [(op, alias) for op in op_db for alias in op.aliases if op.name not in partial]
    assert len(pairs) > 60
    for op, alias in pairs:
        func = op.op if op.op.__name__ == op.name.rpartition(".")[2] else None
        for variant in filter(None, [func or op.method_variant, op.method_variant]):
            assert alias.op in variants(variant), (op.name, alias.name)


X = torch.linspace(-1, 1, 24).reshape(2, 3, 4)
C, I = torch.tensor([0.5, 1.0, 2.0]), torch.tensor([0, 1])  # noqa: E741
ARGUMENTS = {
    **dict.fromkeys([F.dropout, F.alpha_dropout, F.feature_alpha_dropout], (X, 0.5, True)),
    F.embedding: (I, X[0]),
    F.batch_norm: (X, C, C * 2, C * 3, C * 4),
    F.instance_norm: (X, None, None, C, C * 2),
    F.group_norm: (X, 1, C, C * 2),
    F.layer_norm: (X, (4,)),
    F.max_pool1d: (X, 2),
    F.pad: (X, (1, 2)),
    F.mse_loss: (X, X * 2),
    F.cross_entropy: (X[:, :, 0], I),
    F.nll_loss: (X[:, :, 0], I),
    F.leaky_relu: (X, 0.3),
    F.threshold: (X, 0.1, 5.0),
    F.softmax: (X, 1),
    torch.split: (X, 1),
}


@pytest.mark.parametrize("func", ARGUMENTS, ids=lambda func: func.__name__)
def test_a_python_function_and_its_operator_agree_through_our_names(func):
    assert RENAMED.keys() <= ARGUMENTS.keys()
    operator = next(f for f in variants(func) if isinstance(f, torch._ops.OpOverloadPacket))

    class Respell(ms.Mode):
        @ms.handles(operator)
        def respell(self, call):
            return call.redirect(operator)

    torch.manual_seed(0)
    expected = func(*ARGUMENTS[func])
    torch.manual_seed(0)
    with Respell():
        result = func(*ARGUMENTS[func])
    torch.testing.assert_close(result, expected)
