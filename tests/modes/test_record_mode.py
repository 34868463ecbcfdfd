import gc
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode

import modestack as ms
from modestack._torch.disable import torch_function_again
from modestack.modes import CheckFinite, Record


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


@pytest.mark.parametrize("above", [[], [BaseTorchFunctionMode(), CheckFinite(), Record()]])
def test_counts_shapes_and_the_users_line(above):
    layer, x = nn.Linear(3, 2), torch.ones(5, 3)
    with Record() as record, ms.use(*above):
        for _ in range(4):
            site = next_line()
            F.relu(layer(x))
    assert {name: row.calls for name, row in record.rows.items()} == {"F.linear": 4, "F.relu": 4}
    assert record.rows["F.linear"].shapes == {"(5, 3) (2, 3) (2,)": 4}
    assert record.rows["F.linear"].sites == record.rows["F.relu"].sites == {site: 4}


def test_functions_have_the_names_that_users_write():
    x = torch.eye(2)
    with Record() as record:
        torch.mm(x, x), x + x, x[0], torch.linalg.inv(x), torch.einsum("ii", x), x.norm()
        torch.ops.aten.sin.default(x), nn.init.normal_(x), x.shape, F.conv1d(x, x[..., None])
    assert set(record.rows) == {
        *("torch.mm", "Tensor.add", "Tensor.__getitem__", "torch.linalg.inv", "torch.einsum"),
        *("Tensor.norm", "torch.ops.aten.sin.default", "torch.nn.init.normal_", "torch.conv1d"),
    }


def test_a_class_is_named_as_users_write_it():
    with Record() as record:
        torch.device("cpu")
    assert set(record.rows) == {"torch.device"}


def test_it_prints_as_a_table_with_the_slowest_first():
    class Slow(ms.Mode):
        @ms.handles(torch.sin)
        def wait(self, call):
            time.sleep(0.2)
            return call.proceed()

    with Slow(), Record() as record:
        x = torch.ones(2)
        site = next_line()
        x.sin()
    header, first, second = (line.split() for line in str(record).splitlines())
    assert header == ["function", "calls", "ms", "shapes", "sites"]
    assert first[:2] + first[3:] == ["Tensor.sin", "1", "(2,)", site]
    assert float(first[2]) >= 200
    assert second[0] == "torch.ones"


def test_it_holds_no_tensors():
    with Record() as record:
        x = torch.ones(2)
        alive = [weakref.ref(x), weakref.ref(torch.cat([x, x]))]
        del x
    gc.collect()
    assert [ref() for ref in alive] == [None, None]
    assert record.rows["torch.cat"].shapes == {"(2,) (2,)": 1}


def test_ever_new_shapes_and_sites_take_no_more_room():
    def run(sizes):
        with record:
            for size in sizes:
                exec(compile("torch.cat([torch.empty(size)] * size)", f"cell {size}", "exec"))
        row = record.rows["torch.cat"]
        return len(row.shapes), len(row.sites), max(map(len, row.shapes))

    record = Record()
    assert run(range(1, 100)) == run(range(100, 500))
    row = record.rows["torch.cat"]
    assert row.calls == row.shapes.total() == row.sites.total() == 499


def test_the_layers_below_see_only_the_programs_calls():
    seen = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Spy(), Record(), CheckFinite():
        torch.sin(x)
    assert seen == [torch.sin]


def test_a_call_that_fails_is_counted():
    with Record() as record, pytest.raises(RuntimeError):
        torch.ones(2) + torch.ones(3)
    assert record.rows["Tensor.add"].calls == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_tensors_without_a_shape_are_no_trouble():
    with Record() as record:
        nn.LazyLinear(2).double()(torch.ones(1, 3).double())
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]).relu()
    assert record.rows["Tensor.relu"].shapes == {"(?)": 1}


def test_threads_that_share_it_lose_no_count():
    with Record() as record:
        work = ms.snapshot().wrap(lambda _: [torch.ones(1) for _ in range(200)])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert record.rows["torch.ones"].calls == 800


def test_a_call_may_arrive_between_any_two_lines_of_counting_or_printing():
    """A trace function interrupts as a signal handler or a finaliser does, but at every line."""
    record, x, extra = Record(), torch.ones(1), []

    def interrupt(frame, event, arg):
        if frame.f_code.co_filename == Record.__str__.__code__.co_filename:
            extra.append(None)
            with torch_function_again(), record:
                torch.ones(len(extra)).cos()
            return interrupt

    def work():
        sys.settrace(interrupt)
        with record:
            x.sin()
        str(record)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()
    assert (record.rows["Tensor.sin"].calls, record.rows["Tensor.cos"].calls) == (1, len(extra))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_counts_though_another_thread_was_counting():
    from modestack.modes import _record

    record, x = Record(), torch.ones(1)
    with ThreadPoolExecutor(1) as other:
        other.submit(_record._lock.acquire).result()
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            with record:
                x.dim()
            os._exit(record.rows["Tensor.dim"].calls + 40)
        other.submit(_record._lock.release).result()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 41
