"""An attached mode under `torch.compile` and `torch.export`."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import modestack as ms
from helpers.attached_models import (
    EVERYWHERE,
    Names,
    Net,
    PlainTimes,
    Times,
    by_hand,
    inputs,
    results,
)
from helpers.sample_modes import raw_stack

compiled = partial(torch.compile, fullgraph=True, backend="eager")
any_mode = pytest.mark.parametrize("make_mode", [Times, PlainTimes])
any_choice = pytest.mark.parametrize(
    ("where", "names"), [(None, EVERYWHERE), ("", EVERYWHERE), ("blocks.1", ["blocks.1"])]
)


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


@any_mode
@any_choice
@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("run", [None, partial(checkpoint, use_reentrant=False)])
def test_it_compiles_whole_with_checkpoints_too(make_mode, where, names, run, backend):
    model = Net()
    model.run = run
    ms.attach(model, make_mode(), where)
    assert_close(results(compiled(model, backend=backend)), results(by_hand(*names)))
    assert raw_stack() == []


@any_mode
def test_compiled_code_follows_attaching_suspending_and_removing(make_mode):
    model, mode, counter = Net(), make_mode(), CompileCounter()
    fast = compiled(model, backend=counter)
    assert_close(results(fast), results(Net()))
    with ms.attach(model, mode, "blocks.1"):
        for _ in range(2):
            assert_close(results(fast), results(by_hand("blocks.1")))
        assert counter.frame_count == 2
        with ms.suspend(mode):
            assert_close(results(fast), results(Net()))
        assert_close(results(fast), results(by_hand("blocks.1")))
    assert_close(results(fast), results(Net()))


def test_a_suspension_inside_compiled_code_keeps_it_off():
    def both(x):
        with ms.suspend(Times):
            plain = model(x)
        return plain, model(x)

    model = Net()
    ms.attach(model, Times())
    assert_close(compiled(both)(inputs()), (Net()(inputs()), by_hand(*EVERYWHERE)(inputs())))


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_that_are_compiled_one_by_one_each_get_their_own_mode(reentrant):
    model, expected = Net(), by_hand("blocks.0")
    expected.blocks[2].k = 2.0
    model.run = partial(checkpoint, use_reentrant=reentrant)
    ms.attach(model, Times(), "blocks.0")
    ms.attach(model, Times(2.0), "blocks.2")
    for block in model.blocks:
        block.compile(fullgraph=True, backend="eager")
    assert_close(results(model), results(expected))


def test_two_modes_of_one_class_both_apply():
    model, expected = Net(), by_hand(*EVERYWHERE)
    expected.blocks[1].k = 6.0
    ms.attach(model, Times())
    ms.attach(model, Times(2.0), "blocks.1*")
    assert_close(results(compiled(model)), results(expected))


def test_a_modes_own_enter_runs_in_compiled_code():
    class Doubles(PlainTimes):
        def __enter__(self):
            self.k *= 2
            return super().__enter__()

        def __exit__(self, *exception):
            self.k /= 2
            return super().__exit__(*exception)

    model = Net()
    ms.attach(model, Doubles(1.5), "blocks.1")
    assert_close(results(compiled(model)), results(by_hand("blocks.1")))


@pytest.mark.parametrize("where", ["", "blocks.*"])
def test_a_handler_that_asks_for_the_name_breaks_the_graph_and_gets_it(where):
    model = Net()
    ms.attach(model, mode := Names(), where)
    ms.attach(model, Times(), "blocks.1")
    fast = compiled(nn.Sequential(model), fullgraph=False)
    for _ in range(2):
        assert_close(results(fast), results(by_hand("blocks.1")))
    assert mode.seen == ["blocks.0.fc", "blocks.1.fc", "blocks.2.fc"] * 2


@any_choice
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_the_modes_work(where, names, strict):
    model = Net()
    ms.attach(model, Times(), where)
    program = torch.export.export(model, (inputs(),), strict=strict)
    assert_close(program.module()(inputs()), by_hand(*names)(inputs()))


@any_mode
@pytest.mark.parametrize(("where", "names"), [("blocks.1", ["blocks.1"]), ("", EVERYWHERE)])
def test_a_nested_compile_region_is_not_reused_for_a_layer_with_other_modes(
    make_mode, where, names
):
    model = Net()
    model.run = torch.compiler.nested_compile_region(lambda block, x: block(x))
    ms.attach(model, make_mode(), where)
    assert_close(results(compiled(model, backend="aot_eager")), results(by_hand(*names)))
