"""Snapshots, `isolated` and decorators, over every kind of function."""

import asyncio
import gc
import inspect
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import modestack as ms
from helpers.sample_modes import Idle, PlainScale, Scale, Shift, lands_on, modes_on, raw_stack


def taken():
    with ms.device("cpu"), Scale(2), PlainScale(3), torch.device("meta"):
        return ms.snapshot()


def probe():
    return lands_on(), torch.ones(1, device="cpu").item()


def test_restore_gives_exactly_that_stack_and_then_the_old_one():
    state = taken()
    ms.set_default_device("cpu")
    with Scale(5), PlainScale(7):
        before = ms.stack()
        with state.restore():
            assert probe() == ("meta", 6)
            with state.restore(), ms.device("cpu"):
                assert probe() == ("cpu", 6)
        assert ms.stack() == before
        assert probe() == ("cpu", 35)


def test_a_wrapped_pool_job_leaves_nothing_for_the_next():
    def untidy():
        ms.set_default_device("meta")
        ms.enable(Scale())
        for scope in (Idle(), PlainScale(), ms.device("meta"), ms.suspend_all()):
            scope.__enter__()
        torch.set_default_device("meta")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(taken().wrap(untidy)).result()
        left = pool.submit(lambda: (raw_stack(), torch.get_default_device().type)).result()
    assert left == ([], "cpu")


def test_many_threads_can_use_one_snapshot_at_once():
    barrier = threading.Barrier(8, timeout=60)

    @taken().wrap
    def job(_):
        barrier.wait()
        return probe()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(job, range(8))) == {("meta", 6)}


WRAPPERS = {
    "wrap": (lambda function: taken().wrap(function), ("meta", 6)),
    "device": (ms.device("meta"), ("meta", 1)),
    "use": (ms.use(Scale(2), PlainScale(3)), ("cpu", 6)),
    "isolated": (ms.isolated, ("cpu", 1)),
}
OUTSIDE = ("cpu", 1)


@pytest.fixture(params=WRAPPERS)
def wrapper(request):
    return WRAPPERS[request.param]


def test_a_wrapper_keeps_the_kind_and_name_of_its_function(wrapper):
    def plain(): ...
    def generator():
        yield

    async def coroutine(): ...
    async def both():
        yield

    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    for function in (plain, generator, coroutine, both):
        wrapped = wrapper[0](function)
        assert [is_kind(wrapped) for is_kind in kinds] == [is_kind(function) for is_kind in kinds]
        assert wrapped.__name__ == function.__name__


@pytest.mark.parametrize("ending", ["exhaust", "close", "throw", "drop"])
def test_a_generators_scopes_stay_inside_however_it_ends(wrapper, ending):
    wrap, (device, value) = wrapper
    at_the_end = []

    @wrap
    def steps():
        with Scale(10), PlainScale(10):
            try:
                sent = yield probe()
                try:
                    yield sent
                except KeyError:
                    yield probe()
            finally:
                at_the_end.append(probe())
        return "done"

    inside = (device, value * 100)
    generator = steps()
    assert (next(generator), probe()) == (inside, OUTSIDE)
    assert generator.send("sent") == "sent"
    assert (generator.throw(KeyError()), probe()) == (inside, OUTSIDE)
    if ending == "exhaust":
        with pytest.raises(StopIteration, match="done"):
            next(generator)
    elif ending == "throw":
        with pytest.raises(OSError):
            generator.throw(OSError())
    elif ending == "close":
        generator.close()
    else:
        del generator
        gc.collect()
    assert (at_the_end, raw_stack()) == ([inside], [])


def test_an_isolated_generator_sees_its_callers_scopes_beneath_its_own():
    @ms.isolated
    def steps():
        yield probe()
        with ms.device("cpu"), Scale(2):
            while True:
                yield probe()

    generator = steps()
    with ms.device("meta"), PlainScale(3):
        assert [next(generator), next(generator), probe()] == [("meta", 3), ("cpu", 6), ("meta", 3)]
    with torch.device("meta"):
        assert (next(generator), lands_on()) == (("cpu", 2), "meta")
    generator.close()


def test_the_default_and_enabled_modes_outlast_the_generator_that_set_them():
    @ms.isolated
    def steps():
        with ms.device("cpu"):
            ms.set_default_device("meta")
            yield ms.enable(Scale(2))

    handle = next(steps())
    assert probe() == ("meta", 2)
    handle.remove()


def test_an_isolated_function_drops_the_scopes_that_it_left_open():
    ms.isolated(lambda: (Scale().__enter__(), torch.device("meta").__enter__()))()
    assert raw_stack() == []


def test_a_coroutine_keeps_its_scopes_through_await_and_cancellation(wrapper):
    wrap, (device, value) = wrapper
    seen = []

    @wrap
    async def work():
        with Scale(10):
            await asyncio.sleep(0)
            seen.append(probe())
            try:
                await asyncio.sleep(60)
            finally:
                seen.append(probe())

    async def main():
        task = asyncio.create_task(work())
        for _ in range(3):
            await asyncio.sleep(0)
            assert probe() == OUTSIDE
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert (seen, raw_stack()) == ([(device, value * 10)] * 2, [])


@pytest.mark.parametrize("ending", ["exhaust", "close", "drop", "outlive the loop"])
def test_an_async_generator_keeps_its_scopes(wrapper, ending):
    wrap, (device, value) = wrapper
    at_the_end, kept = [], []

    @wrap
    async def steps():
        with Scale(10):
            try:
                await asyncio.sleep(0)
                sent = yield probe()
                try:
                    yield sent
                except KeyError:
                    yield probe()
            finally:
                await asyncio.sleep(0)
                at_the_end.append(probe())

    async def main():
        generator = steps()
        assert (await anext(generator), probe()) == (inside, OUTSIDE)
        assert await generator.asend("sent") == "sent"
        assert await generator.athrow(KeyError()) == inside
        if ending == "exhaust":
            assert [item async for item in generator] == []
        elif ending == "close":
            await generator.aclose()
        elif ending == "drop":
            del generator
            for _ in range(5):
                await asyncio.sleep(0)
        else:
            kept.append(generator)

    inside = (device, value * 10)
    asyncio.run(main())
    assert (at_the_end, raw_stack()) == ([inside], [])


@pytest.mark.parametrize("scope", [ms.device, torch.device])
@pytest.mark.parametrize("how", ["isolated", "installed"])
def test_each_task_sees_only_its_own_scopes(how, scope, request):
    wrap = ms.isolated if how == "isolated" else request.getfixturevalue(how) or (lambda f: f)

    @wrap
    async def hold(device):
        with scope(device) if device else Idle():
            await asyncio.sleep(0)
            seen = ms.get_default_device().type
            await asyncio.sleep(0)
        return seen

    async def main():
        return await asyncio.gather(hold("meta"), hold("xpu"), hold(None))

    assert (asyncio.run(main()), raw_stack()) == (["meta", "xpu", "cpu"], [])


def test_a_task_and_to_thread_start_from_their_creators_scopes(installed):
    async def child():
        await asyncio.sleep(0)
        return probe()

    async def main():
        with ms.device("meta"), Scale(2), PlainScale(3):
            task = asyncio.create_task(child())
            in_thread = await asyncio.to_thread(probe)
        return await task, in_thread, await asyncio.get_running_loop().run_in_executor(None, probe)

    assert asyncio.run(main()) == (("meta", 6), ("meta", 6), OUTSIDE)


def test_a_default_set_in_a_task_lasts(installed):
    async def cell():
        with ms.device("cpu"):
            torch.set_default_device("meta")
            await asyncio.sleep(0)

    asyncio.run(cell())
    assert lands_on() == "meta"


def test_a_task_that_is_cancelled_before_it_starts_is_quiet(installed, recwarn):
    async def main():
        task = asyncio.create_task(asyncio.sleep(60))
        task.cancel()
        assert "sleep" in repr(task)
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())
    gc.collect()
    assert not recwarn


@pytest.mark.parametrize(("threads", "expected"), [(False, "cpu"), (True, "meta")])
def test_a_new_thread_may_start_with_the_default_but_nothing_else(installed, threads, expected):
    ms.install(threads=threads)
    ms.set_default_device("meta")
    with ms.device("xpu"), Scale(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(probe).result() == (expected, 1)


def test_many_threads_and_tasks_never_see_each_others_scopes(installed):
    def check(device, modes):
        assert (ms.get_default_device().type, modes_on()) == (device, modes)
        assert lands_on() == device
        checks.append(None)

    async def nest(rng, device, modes, levels):
        check(device, modes)
        await asyncio.sleep(0)
        check(device, modes)
        if not levels:
            raise rng.choice([KeyError, asyncio.CancelledError])
        inner, mode = rng.choice(["cpu", "meta"]), rng.choice([Scale, PlainScale])()
        try:
            with rng.choice([ms.device, torch.device])(inner), rng.choice([mode, ms.use(mode)]):
                deeper = nest(rng, inner, [*modes, mode], levels - 1)
                await (asyncio.create_task(deeper) if rng.random() < 0.3 else deeper)
        except KeyError:
            pass
        finally:
            check(device, modes)

    async def crowd(seed):
        rng = random.Random(seed)
        jobs = [nest(random.Random(rng.random()), "cpu", [], rng.randint(1, 3)) for _ in range(63)]
        tasks = list(map(asyncio.create_task, jobs))
        for task in rng.sample(tasks, 6):
            await asyncio.sleep(0)
            task.cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    def thread(seed):
        errors = [e for e in asyncio.run(crowd(seed)) if isinstance(e, Exception)]
        return errors, raw_stack()

    checks = []
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(thread, range(16))) == [([], [])] * 16
    assert len(checks) > 5000


@pytest.mark.parametrize("generation", [None, 0, 1])
def test_a_generator_in_a_cycle_takes_nothing_with_it(generation):
    class Owner:
        @ms.isolated
        def steps(self):
            with torch.device("meta"), PlainScale(), Idle():
                yield

    owner = Owner()
    owner.generator = owner.steps()
    if generation is not None:
        gc.collect(generation)
    next(owner.generator)
    del owner
    with Scale(3):
        gc.collect()
        assert probe() == ("cpu", 3)


def test_a_layer_put_below_another_stays_there_across_steps(installed):
    @ms.use(Shift(1), below=Scale)
    def steps():
        yield probe()[1]
        yield probe()[1]

    async def main():
        with ms.use(Shift(1), below=Scale):
            await asyncio.sleep(0)
            return probe()[1]

    handle = ms.enable(Scale(3))
    assert (*steps(), asyncio.run(main())) == (6, 6, 6)
    with ms.use(Shift(1), below=Scale):
        asyncio.run(asyncio.sleep(0))
        assert probe()[1] == 6
    handle.remove()


def test_work_that_a_plain_callable_returns_is_carried_too():
    async def later():
        return probe()

    state = taken()
    assert list(state.wrap(lambda: (probe() for _ in range(1)))()) == [("meta", 6)]
    assert asyncio.run(state.wrap(lambda: later())()) == ("meta", 6)
    assert ms.isolated(staticmethod(probe))() == OUTSIDE


def test_torchs_setter_inside_a_restore_leaves_the_threads_default():
    ms.set_default_device("meta")
    ms.snapshot().wrap(torch.set_default_device)("cpu")
    assert lands_on() == "meta"


def test_an_accelerator_goes_along_to_threads_tasks_and_generators(installed, ms_device):
    def made():
        ones = torch.ones(1)
        return ones.device, ones.item()

    async def main():
        with ms.device(ms_device), Scale(2):
            task = asyncio.create_task(asyncio.to_thread(made))
            state = ms.snapshot()
        with ThreadPoolExecutor(1) as pool:
            in_pool = pool.submit(state.wrap(made)).result()
        return await task, in_pool, *state.wrap(lambda: (made() for _ in range(1)))()

    assert asyncio.run(main()) == ((ms_device, 2),) * 3
