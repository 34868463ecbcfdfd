"""What becomes of a pending collective: its handle, its trace, its failure and its memory."""

import sys
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import modestack as ms
from helpers.late_rank import COLLECTIVES, DELAY, wait
from modestack.distributed import CommTensor, auto_wait
from modestack.distributed._async import draining
from modestack.distributed._async.pending import pending

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning"),
]


def test_a_futures_callback_may_use_the_tensor(late, way):
    with way.block():
        t = way.wrap(late.mine())
        with late.held():
            future = dist.all_reduce(t, async_op=True).get_future().then(lambda _: t * 2)
        assert t.tolist() == [3] * 4
        assert future.wait().tolist() == [6] * 4


def test_a_receive_from_anyone_names_its_source(late, way):
    if late.device != "cpu":
        pytest.skip("NCCL has no receive from any source")
    with way.block():
        t = way.wrap(late.mine())
        assert (dist.send(t, 0) or 1 if late.rank else dist.recv(t)) == 1
        assert t.tolist() == [2] * 4


def test_a_wait_that_times_out_leaves_the_collective_pending(late, way):
    if late.device != "cpu":
        pytest.skip("NCCL ends the process on a timeout")
    with way.block():
        t = way.wrap(late.mine())
        with late.held():
            work = dist.all_reduce(t, async_op=True)
            if late.rank == 0:
                assert not work.is_completed()
                with pytest.raises(RuntimeError, match="timed out"):
                    work.wait(timedelta(milliseconds=5))
        assert t.tolist() == work.result()[0].tolist() == [3] * 4
        assert work.wait()


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter"])
def test_a_trace_has_the_wait_just_before_the_use(late, way, name, tracing_mode):
    def step(x):
        with way.block():
            t = way.wrap(x + 0)
            work = COLLECTIVES[name](late, t)
            other = x.sin()
            result = t * 2
            work.wait()
        return result, other

    traced = make_fx(step, tracing_mode=tracing_mode)(late.mine())
    traced.graph.eliminate_dead_code()
    traced.recompile()
    names = [node.name.rstrip("_0123456789") for node in traced.graph.nodes]
    assert names[names.index("sin") + 1 :][:2] == ["wait_for_collective", "mul"]
    time.sleep(DELAY * late.rank)
    assert traced(late.mine())[0].tolist() == [6] * 4


def test_a_trace_may_take_and_return_a_comm_tensor(late):
    def step(t):
        dist.all_reduce(t, async_op=True)
        return t[:2]

    example = CommTensor(late.mine())
    traced = make_fx(step)(example)
    assert example.tolist() == [3] * 4
    time.sleep(DELAY * late.rank)
    assert traced(late.full(5)).tolist() == [10] * 2


@pytest.fixture
def impatient_group(late):
    if late.device != "cpu":
        pytest.skip("NCCL ends the process on a failure")
    group = dist.new_group()
    group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=0.1))
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("noticed", [False, True])
def test_a_failure_is_raised_at_the_use(late, way, impatient_group, noticed):
    if late.rank == 0:
        with way.block():
            t = way.wrap(late.mine())
            work = dist.all_reduce(t, group=impatient_group, async_op=True)
            line = sys._getframe().f_lineno - 1
            while noticed and not work.is_completed():
                time.sleep(0.01)
            with pytest.raises(
                RuntimeError, match=rf"all_reduce, started at .*\.py:{line}, failed"
            ):
                t * 2
            t.zero_()
        with pytest.raises(RuntimeError, match="all_reduce"):
            work.wait()


@pytest.mark.parametrize("error", [None, KeyError])
def test_an_unused_failure_is_raised_on_leaving_and_hides_nothing(late, impatient_group, error):
    if late.rank == 0:
        with pytest.raises(error or RuntimeError, match="broadcast, started at"), auto_wait():
            dist.broadcast(late.mine(), 1, group=impatient_group, async_op=True)
            if error:
                raise error
        assert ms.stack() == ()


@pytest.mark.parametrize("name", ["irecv", "batch_isend_irecv", "all_reduce"])
def test_an_exception_does_not_wait_for_what_the_other_rank_has_yet_to_do(late, name, monkeypatch):
    monkeypatch.setattr(draining, "GRACE", 0.05)
    wait(COLLECTIVES[name](late, right := late.mine()))
    out = late.mine()
    with late.held(), pytest.raises(KeyError) as caught, auto_wait():
        works = COLLECTIVES[name](late, out)
        raise KeyError
    if late.rank == 0 and late.is_certain:
        assert f"did not wait for {name}, started at" in caught.value.__notes__[0]
    with auto_wait():
        assert out.tolist() == right.tolist()
    wait(works)


@pytest.mark.parametrize(
    "name", ["all_reduce", "irecv", "batch_isend_irecv", "reduce_scatter_tensor"]
)
def test_a_long_loop_holds_few_tensors(late, way, name, monkeypatch):
    monkeypatch.setattr(draining, "LIMIT", 8)
    monkeypatch.setattr(draining, "SHORT_PATIENCE", 10)
    storages, most = [], 0
    with way.block():
        for _ in range(40):
            plain = late.mine()
            storages.append(weakref.ref(plain.untyped_storage()))
            COLLECTIVES[name](late, way.wrap(plain))
            most = max(most, sum(ref() is not None for ref in storages))
        del plain
    draining.wait_for_all(pending.all())
    assert most <= 8 + 3  # Gloo's two threads each keep their last work.


@pytest.mark.parametrize("by", ["handle", "use"])
@pytest.mark.parametrize("name", ["irecv", "batch_isend_irecv"])
def test_waiting_lets_go_of_the_tensor(late, way, name, by):
    with way.block():
        plain = late.mine()
        storage = weakref.ref(plain.untyped_storage())
        works = COLLECTIVES[name](late, way.wrap(plain))
        wait(works) if by == "handle" else way.wrap(plain).zero_()
        del plain, works
        assert storage() is None
    draining.wait_for_all(pending.all())


def test_using_a_member_of_a_batch_waits_for_no_other_collective(late, way):
    other_group = dist.new_group()
    dist.all_reduce(other := late.mine(), group=other_group)
    wait(COLLECTIVES["batch_isend_irecv"](late, late.mine()))
    with way.block():
        works = COLLECTIVES["batch_isend_irecv"](late, out := way.wrap(late.mine()))
        with late.held():
            work = dist.all_reduce(other, group=other_group, async_op=True)
            assert out.tolist() == [late.peer + 1] * 4
        wait([*works, work])


def test_the_future_of_a_batch_is_not_trusted(late, way):
    if late.device == "cpu":
        pytest.skip("gloo has no future for a send or a receive")
    wait(COLLECTIVES["batch_isend_irecv"](late, late.mine()))
    with way.block():
        with late.held():
            (work,) = COLLECTIVES["batch_isend_irecv"](late, out := way.wrap(late.mine()))
            work.get_future().wait()
        assert out.tolist() == [late.peer + 1] * 4


def test_a_handle_says_when_the_device_has_finished(late, way):
    with way.block():
        work = dist.all_reduce(way.wrap(late.mine()), async_op=True)
        assert work.wait()
        assert late.device != "sim" or not work.is_completed()
        assert work.wait(timedelta(seconds=20)) and work.is_completed()


def test_each_stream_that_uses_the_tensor_waits(late, way):
    if late.device != "cuda":
        pytest.skip("it needs streams")
    dist.all_reduce(late.mine() * 2)
    sides = torch.cuda.Stream(), torch.cuda.Stream()
    with way.block():
        t = way.wrap(late.mine())
        torch.cuda.synchronize()
        with late.held():
            dist.all_reduce(t, async_op=True)
        results = []
        for side in sides:
            with torch.cuda.stream(side):
                results.append(t * 2)
    torch.cuda.synchronize()
    assert [result.tolist() for result in results] == [[6] * 4] * 2


@pytest.mark.parametrize("columns", [False, True], ids=["rows", "columns"])
def test_the_limit_gives_way_rather_than_deadlock(late, columns, monkeypatch):
    monkeypatch.setattr(draining, "LIMIT", 4)
    table = late.full(-1, 80).view(2, 40).t() if columns else late.full(-1, 80).view(40, 2)
    with auto_wait():
        with late.held():
            for n, t in enumerate(table):
                dist.isend(late.full(n, 2), 0) if late.rank else dist.irecv(t, 1)
        assert late.rank or table.tolist() == [[n, n] for n in range(40)]
