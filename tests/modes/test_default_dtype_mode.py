"""DefaultDtype, against `torch.set_default_dtype`."""

import array
import collections
import contextlib
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import modestack as ms
from modestack.modes import DefaultDtype


@contextlib.contextmanager
def torchs_default(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def under(scope, function):
    torch.manual_seed(0)
    with scope:
        return function()


NAMES = {
    "torch": torch,
    "np": np,
    "array": array.array,
    "deque": collections.deque,
    "nn": nn,
    "n": torch.tensor([1, 2, 7]),
    "mask": torch.tensor([True, False, True]),
    "x": torch.tensor([0.1, 0.2, 0.7]),
}

EXPRESSIONS = """
torch.empty(2).zero_(); torch.empty_strided((2,), (1,)).zero_(); torch.zeros(2, 3); torch.eye(2)
torch.ones(size=(2,)); torch.ones(2, dtype=None); torch.ones(2, dtype=torch.float32)
torch.ones(2, dtype=torch.int8); torch.ones(2, dtype=float); torch.ones(3, out=x.clone())
torch.ones(3, out=n.clone()); torch.rand(2); torch.randn(2); torch.randint(5, (2,))
torch.randperm(3); torch.normal(0.0, 1.0, (2,)); torch.normal(0, 1, size=(2,)); torch.normal(x, 1.0)
torch.full((2,), 0.1); torch.full((2,), 1); torch.full((2,), True); torch.full((2,), fill_value=0.1)
torch.full((2,), x[0]); torch.full((2,), n[0]); torch.full((2,), np.float32(0.5))
torch.arange(3); torch.arange(3.0); torch.arange(0, 1, 0.1); torch.arange(0, 3, step=0.5)
torch.arange(end=2.0); torch.arange(n[2]); torch.arange(np.float64(2)); torch.arange(np.int64(2))
torch.linspace(0, 1, 4); torch.logspace(0, 1, 4); torch.linspace(x[0], x[1], 3)
torch.scalar_tensor(1); torch.hann_window(4); torch.kaiser_window(4); torch.fft.fftfreq(4)
torch.tensor(0.1); torch.tensor([1, 0.1]); torch.tensor([[1], [0.1]]); torch.tensor([1, 2])
torch.tensor([True]); torch.tensor([]); torch.tensor([[], []]); torch.tensor(range(3))
torch.tensor(data=(0.1,)); torch.tensor(np.float32([0.1])); torch.tensor(np.float64([0.1]))
torch.tensor([np.float32(0.1)]); torch.tensor([np.float64(0.1), 0.1]); torch.tensor([n[0], 0.1])
torch.tensor([x[0], x[1]]); torch.tensor([x[0], 0.1]); torch.as_tensor(x); torch.as_tensor([0.1])
torch.as_tensor([0.1], dtype=torch.half); torch.asarray([0.1]); torch.asarray(x); torch.asarray([1])
torch.sparse_coo_tensor([[0]], [0.1], (2,), check_invariants=True).to_dense()
torch.sparse_coo_tensor([[0]], [1], (2,), check_invariants=True).to_dense()
torch.ops.aten.ones([2]); torch.ops.aten.full.default([2], 0.1); torch.ops.aten.arange(2.0)
torch.zeros_like(x); torch.zeros_like(n); x.new_ones(2); x.new_tensor([0.1]); n.float(); x.sin()
n / 3; 3 / n; n / n; n // 2; n // 0.3; torch.div(n, 2, rounding_mode="floor"); x / n; n / x[0]
n * 0.1; 0.1 * n; n + 0.1; 0.1 - n; n - 0.1; n**0.5; 0.5**n; n % 0.3; 2.5 % n; n * 2; n + n
mask * 0.1; mask + mask; x * 0.1; torch.mul(n, other=0.1); n.clamp(min=1.5); n.clamp(min=2)
n.sqrt(); torch.log(input=n); n.sigmoid(); torch.atan2(n, n); torch.special.ndtr(n); n.sum()
torch.where(mask, 0.1, 0.2); torch.where(mask, n, 0.1); torch.where(mask, 0.1, x); n > 1.5
torch.where(mask, 1, 2); torch.where(mask, 1, 0.1); n.where(mask, 0.1); torch.where(mask)
torch.mul(n, np.float32(0.1)); n + np.float16(0.5); n * np.int32(2); torch.gradient(n)
torch.true_divide(3, 7); torch.add(1, 0.1); torch.add(1, 2); torch.div(input=3, other=7)
torch.div(7, 2, rounding_mode="floor"); torch.mul(0.5, 3); torch.gradient(n, spacing=0.5)
torch.tensor(deque([0.1, 1])); torch.tensor(deque([1])); torch.as_tensor(array("d", [0.1]))
torch.tensor(array("f", [0.1])); torch.tensor(array("i", [1])); torch.tensor([deque([0.1])])
torch.tensor([16777217]) > 16777216.5; torch.tensor([16777217]) == 16777216.0; 2.5 <= n; n != 2
(torch.lt(n, 1.5, out=(m := mask.logical_not())), m); torch.div(n, 3, out=x.double())
nn.Linear(2, 2).weight; nn.BatchNorm1d(2).state_dict(); nn.Linear(2, 2, dtype=torch.half).weight
"""
COMPLEX = "torch.tensor([1j, 0.1]); torch.full((2,), 0.1j); torch.linspace(0, 1j, 3); n * 0.1j"
COMPLEX += "; torch.add(0.1j, 1); torch.add(1, 0.1j)"


@pytest.mark.parametrize(
    ("dtype", "source"),
    [(torch.float64, f"{EXPRESSIONS};{COMPLEX}; torch.fft.fft(n)"), (torch.bfloat16, EXPRESSIONS)],
    ids=["float64", "bfloat16"],
)
def test_results_are_those_of_torchs_own_default(dtype, source):
    for expression in filter(None, map(str.strip, source.replace("\n", ";").split(";"))):

        def run(expression=expression):
            return eval(expression, NAMES)

        actual, expected = under(DefaultDtype(dtype), run), under(torchs_default(dtype), run)
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, msg=lambda m, e=expression: f"{e}: {m}"
        )


@pytest.mark.slow
def test_integer_samples_of_every_operator_get_the_dtype_of_torchs_own_default():
    from torch.testing._internal.common_methods_invocations import op_db

    # The first three promote only partway through, which no mode sees. The last needs a GPU.
    left_out = "local_response_norm", "native_dropout_backward", "with_distance_loss", "jiterator"
    wrong = set()
    for op in op_db:
        if torch.int64 not in op.supported_dtypes("cpu") or any(n in op.name for n in left_out):
            continue
        for sample, _ in zip(op.sample_inputs("cpu", torch.int64), range(8), strict=False):

            def dtypes(op=op, sample=sample):
                result = op(sample.input, *sample.args, **sample.kwargs)
                results = result if isinstance(result, list | tuple) else [result]
                return [getattr(r, "dtype", None) for r in results]

            with warnings.catch_warnings(action="ignore"):
                expected = under(torchs_default(torch.float64), dtypes)
                if under(DefaultDtype(torch.float64), dtypes) != expected:
                    wrong.add(op.name)
    assert not wrong, " ".join(sorted(wrong))


def test_the_innermost_block_wins_and_torchs_default_is_untouched():
    with DefaultDtype(torch.float64):
        with DefaultDtype(torch.float32):
            assert torch.ones(1).dtype == (torch.arange(2) / 2).dtype == torch.float32
        assert torch.ones(1).dtype == torch.float64
        assert torch.get_default_dtype() == torch.float32
    assert torch.ones(1).dtype == torch.float32


def test_other_threads_are_untouched():
    made = []
    with DefaultDtype(torch.float16):
        thread = threading.Thread(target=lambda: made.append(torch.ones(1)))
        thread.start()
        thread.join()
    assert made[0].dtype == torch.float32


def test_the_default_device_still_applies():
    mask = torch.tensor([True])
    with ms.device("meta"), DefaultDtype(torch.float16):
        made = torch.tensor([0.5])
        chosen = torch.where(mask, 0.5, 1.5)
    assert (made.device.type, made.dtype) == ("meta", torch.float16)
    assert (chosen.device.type, chosen.dtype) == ("cpu", torch.float16)


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64, "float32", None, []])
def test_only_a_float_dtype_is_accepted(dtype):
    with pytest.raises(TypeError, match="cannot be the default dtype"):
        DefaultDtype(dtype)
