"""NumPy reads the tensors of an accelerator default, and cannot write to them by mistake."""

import numpy as np
import pytest
import torch

import modestack as ms

pytestmark = pytest.mark.filterwarnings(
    "ignore:__array.*:DeprecationWarning",  # about torch's signatures, on the cpu too
    "ignore:The given NumPy array is not writable",  # from assert_close
)

SHARED_ON_CPU = {
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "asarray, same dtype": lambda x: np.asarray(x, dtype=np.float32),
    "a strided view": lambda x: x.T[1:].numpy(),
    "a scalar": lambda x: x[1, 1].numpy(),
    "a parameter": torch.no_grad()(lambda x: torch.nn.Parameter(x).numpy()),
}
COPIED_ON_CPU = {
    "array": np.array,
    "asarray, other dtype": lambda x: np.asarray(x, dtype=np.float64),
    "a list of tensors": lambda x: np.array([x[0], x[1]]),
    "concatenate": lambda x: np.concatenate([x, np.ones((1, 3))]),
}


def matrix():
    return torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize("convert", SHARED_ON_CPU.values(), ids=SHARED_ON_CPU)
def test_an_array_that_would_share_memory_is_read_only(convert, as_on_cpu, either):
    array = as_on_cpu(lambda: convert(matrix()))
    with pytest.raises(ValueError, match="read-only"):
        array[...] = 0


@pytest.mark.parametrize("convert", COPIED_ON_CPU.values(), ids=COPIED_ON_CPU)
def test_an_array_that_would_be_a_copy_can_be_written(convert, as_on_cpu):
    assert as_on_cpu(lambda: convert(matrix())).flags.writeable


@pytest.mark.parametrize(
    "compute",
    [np.sqrt, lambda x: x * np.ones(3), lambda x: np.greater(x, 2), lambda x: np.exp(x[0, 1])],
)
def test_a_ufunc_gives_a_tensor_on_the_same_device(compute, as_on_cpu, default):
    assert as_on_cpu(lambda: compute(matrix())).device == default


def test_a_ufunc_cannot_write_into_the_copy(default):
    with pytest.raises(ValueError, match="read-only"):
        np.negative(np.ones(3), out=torch.ones(3).numpy())


def test_what_works_on_plain_torch_is_unchanged(default):
    host = torch.zeros(2, device="cpu")
    host.numpy()[0] = np.asarray(host)[1] = 1
    assert host.tolist() == [1, 1]
    assert np.sqrt(host).is_cpu
    assert matrix().numpy(force=True).flags.writeable
    assert matrix().cpu().numpy().flags.writeable


def test_a_tensor_that_needs_grad_is_still_refused(default):
    with pytest.raises(RuntimeError, match="requires grad"):
        torch.ones(1, requires_grad=True).numpy()


def test_only_the_default_device_is_read(default):
    x = matrix()
    with ms.device(default.type), ms.Mode():
        assert x.numpy().sum() == 15
    others = ["cpu", "meta", torch.device(default.type, default.index + 1)]
    for other in others:
        with ms.device(other), pytest.raises(TypeError, match="can't convert"):
            x.numpy()
    with ms.device("meta"), pytest.raises(TypeError, match="can't convert meta"):
        matrix().numpy()


def test_numpy_calls_still_compile(default):
    compiled = torch.compile(lambda x: np.sin(x.numpy()), fullgraph=True, backend="eager")
    x = torch.zeros(2, device="cpu")
    assert compiled(x).tolist() == [0, 0]
