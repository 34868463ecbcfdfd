"""Under `install()`, a task has its own scopes however it is made."""

import asyncio
import sys
import warnings
from asyncio import Task as ImportedBeforeInstall

import pytest

import modestack as ms
from helpers.sample_modes import lands_on, raw_stack


async def hold(device):
    with ms.device(device):
        await asyncio.sleep(0)
        return lands_on()


async def both(make_task, function=hold):
    return await asyncio.gather(make_task(function("meta")), make_task(function("cpu")))


@pytest.mark.filterwarnings("error")
def test_a_task_made_by_calling_the_class_is_isolated(installed):
    def make(coro):
        options = {"eager_start": True} if sys.version_info >= (3, 12) else {}
        return asyncio.Task(coro, loop=asyncio.get_running_loop(), **options)

    assert (asyncio.run(both(make)), raw_stack()) == (["meta", "cpu"], [])


def test_every_task_is_still_an_instance_of_the_class(installed):
    class Mine(asyncio.Task):
        pass

    async def main():
        tasks = [make(hold("cpu")) for make in (asyncio.create_task, asyncio.Task, Mine)]
        assert all(isinstance(task, asyncio.Task) for task in tasks)
        assert [isinstance(task, Mine) for task in tasks] == [False, False, True]
        await asyncio.gather(*tasks)

    asyncio.run(main())


@pytest.mark.filterwarnings("error")
def test_tasks_on_uvloop_are_isolated(installed):
    uvloop = pytest.importorskip("uvloop")

    async def main():
        with ms.device("meta"):
            in_thread = await asyncio.to_thread(lands_on)
        return [*await both(asyncio.create_task), in_thread]

    assert uvloop.run(main()) == ["meta", "cpu", "meta"]
    ms.uninstall()
    assert "create_task" not in vars(uvloop.Loop)
    ms.install()
    assert uvloop.run(main()) == ["meta", "cpu", "meta"]


def test_a_task_that_cannot_be_reached_warns_unless_it_is_isolated(installed):
    with pytest.warns(RuntimeWarning, match="isolated") as caught:
        asyncio.run(both(ImportedBeforeInstall))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert asyncio.run(both(ImportedBeforeInstall, ms.isolated(hold))) == ["meta", "cpu"]
        ms.uninstall()
        asyncio.run(both(ImportedBeforeInstall))
