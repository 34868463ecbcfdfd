"""`attach`: which modules have the mode on, and what it leaves of a model."""

import copy
import gc
import inspect
import io
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction

import modestack as ms
from helpers.attached_models import (
    EVERYWHERE,
    Block,
    Names,
    Net,
    PlainTimes,
    Times,
    by_hand,
    inputs,
    results,
)
from helpers.sample_modes import Spy, interrupted, raw_stack


@pytest.mark.parametrize("make_mode", [Times, PlainTimes])
@pytest.mark.parametrize(
    ("where", "names"),
    [
        (None, EVERYWHERE),
        ("", EVERYWHERE),
        ("*", EVERYWHERE),
        ("blocks.1", ["blocks.1"]),
        ("*.2", ["blocks.2"]),
        ("blocks", EVERYWHERE[1:]),
        (Block, EVERYWHERE[1:]),
        (nn.Linear, []),
        (("blocks.0", nn.Conv1d, "blocks.2*"), ["blocks.0", "blocks.2"]),
    ],
)
def test_the_mode_is_on_once_in_the_chosen_modules(make_mode, where, names):
    model = Net()
    ms.attach(model, make_mode(), where)
    assert_close(results(model), results(by_hand(*names)))
    assert raw_stack() == []


@pytest.mark.parametrize(
    ("where", "error", "says"),
    [
        ("block.1", ValueError, "nearest names to 'block.1' are 'blocks.1'"),
        ("fc", ValueError, "'blocks.0.fc'"),
        ("blocks.[01]", ValueError, "matches no module"),
        (nn.Bilinear, ValueError, "nearest classes to Bilinear are Linear"),
        ([], ValueError, "matches no module"),
        (nn.ReLU(), TypeError, "not a ReLU"),
        (["blocks.0", 1], TypeError, "not 1"),
    ],
)
def test_a_bad_where_is_an_error_that_changes_nothing(where, error, says):
    model = Net()
    with pytest.raises(error, match=says):
        ms.attach(model, Times(), where)
    assert not any("forward" in vars(module) for module in model.modules())


def test_other_bad_arguments_are_errors():
    with pytest.raises(TypeError, match=r"nn\.Module and then a mode"):
        ms.attach(Times(), Net())
    with pytest.raises(TypeError, match="pass an instance"):
        ms.attach(Net(), Times)


def test_one_idle_pattern_among_several_gets_a_warning():
    with pytest.warns(UserWarning, match="'block.1' in `where` matches no module") as caught:
        ms.attach(Net(), Times(), ["blocks.0", "block.1"])
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module_cannot_be_chosen_and_a_model_may_hold_one():
    model = nn.Sequential(Block(), torch.jit.script(nn.Tanh()))
    with pytest.raises(TypeError, match="'1' is TorchScript"):
        ms.attach(model, Times(), "1")
    expected = torch.sin(model[0].fc(inputs()) * 3).tanh()
    ms.attach(model, Times())
    assert_close(model(inputs()), expected)


def test_modes_stack_in_the_order_of_attaching_and_go_in_any_order():
    class Shift(ms.Mode):
        @ms.handles(torch.sin)
        def shift(self, call):
            return call.proceed(input=call["input"] + 1)

    block, x = Block(), inputs()
    first, second = ms.attach(block, Times()), ms.attach(block, Shift())
    assert_close(block(x), torch.sin((block.fc(x) + 1) * 3))
    first.remove()
    assert_close(block(x), torch.sin(block.fc(x) + 1))
    second.remove()
    assert_close(block(x), torch.sin(block.fc(x)))


def test_it_is_on_in_any_thread_and_when_forward_is_called_directly():
    model = Net()
    ms.attach(model, Times(), "blocks.1")
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(model.blocks[1].forward, [inputs()] * 4))
    assert_close(outputs, [by_hand("blocks.1").blocks[1](inputs())] * 4)


def test_a_modules_hooks_run_outside_the_mode():
    block = Block()
    block.register_forward_hook(lambda module, args, result: torch.sin(result))
    ms.attach(block, Times())
    assert_close(block(inputs()), torch.sin(block.fc(inputs()) * 3).sin())


@pytest.mark.parametrize("scope", [partial(ms.suspend, Times), ms.suspend_all])
def test_a_suspension_keeps_it_off(scope):
    model = Net()
    ms.attach(model, Times(), Block)
    with scope():
        assert_close(results(model), results(Net()))


def test_a_handler_may_call_a_chosen_module():
    class Twice(ms.Mode):
        @ms.handles(torch.sin)
        def again(self, call):
            return block(call["input"])

    block = Block()
    expected = block(block.fc(inputs()))
    ms.attach(block, Twice())
    assert_close(block(inputs()), expected)


def test_a_modes_own_enter_and_exit_run_once_for_each_outermost_module():
    class Counts(PlainTimes):
        def __enter__(self):
            events.append("enter")
            return super().__enter__()

        def __exit__(self, *exception):
            events.append("exit")
            return super().__exit__(*exception)

    model, events = Net(), []
    ms.attach(model, Counts(), "blocks.*")
    assert_close(results(model), results(by_hand(*EVERYWHERE[1:])))
    assert events == ["enter", "exit"] * 3


def test_torchs_transformer_runs_a_chosen_module_instead_of_its_fast_path(either):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    ms.attach(model, mode := Names(), "*.linear1")
    with torch.no_grad():
        model(torch.ones(1, 3, 4))
    assert mode.seen == ["layers.0.linear1", "layers.1.linear1"]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_in_forward_leaves_the_stack_clean(error):
    def fail(*_):
        raise error

    model = Net()
    ms.attach(model, Times())
    ms.attach(model, PlainTimes(), Block)
    model.blocks[1].fc.register_forward_hook(fail)
    with Spy() as spy:
        with pytest.raises(error):
            model(inputs())
        assert [layer.mode for layer in ms.stack()] == [spy]
    assert raw_stack() == []


def test_an_interrupt_at_any_point_leaves_the_stack_clean_and_the_mode_attached():
    block, x = Block(), inputs()
    expected = torch.sin(block.fc(x) * 3)
    ms.attach(block, Times())
    for point in itertools.count():
        stopped = interrupted(lambda: block(x), point)
        assert raw_stack() == [], point
        assert torch.equal(block(x), expected), point
        if not stopped:
            break
    assert point > 10


def test_threads_that_overlap_in_a_module_each_have_the_mode():
    def meet(x):
        barrier.wait(timeout=60)
        return x

    block, barrier = Block(), threading.Barrier(3)
    block.fc.forward = meet
    ms.attach(block, Times())
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(block, [inputs()] * 12)), [torch.sin(inputs() * 3)] * 12)


def test_runs_under_changing_scopes_have_the_layers_of_the_moment():
    model = Net()
    ms.attach(model, Times(), Block)
    for outer in (None, Times(2.0), None, PlainTimes(2.0), ms.device("cpu"), None):
        k = getattr(outer, "k", 1.0)
        expected = by_hand(*EVERYWHERE[1:], k=3 * k)
        expected.k = k
        with outer or ms.use():
            output = model(inputs())
        assert_close(output, expected(inputs()))


def test_names_are_those_in_the_model_given_to_attach():
    model, whole, part, neither = Net(), Names(), Names(), Names()
    ms.attach(model, whole, "blocks.1")
    ms.attach(model.blocks[1], part, nn.Linear)
    with neither:
        nn.Sequential(model)(inputs())
        model.blocks[1](inputs())
    assert whole.seen == ["blocks.1.fc"] * 2
    assert part.seen == ["fc"] * 2
    assert neither.seen == ["0.blocks.0.fc", "0.blocks.1.fc", "0.blocks.2.fc", "fc"]


@pytest.mark.parametrize("kind", ["own __torch_function__", "descends"])
def test_every_kind_of_mode_gets_those_names(kind):
    class Own(Names):
        def __torch_function__(self, *args, **kwargs):
            return super().__torch_function__(*args, **kwargs)

    model = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 2)})
    mode = Names() if kind == "descends" else Own()
    mode.descend = True
    ms.attach(model, mode)
    model["attention"](*[inputs()] * 3)
    assert set(mode.seen) == {"attention"}


def test_a_shared_module_has_its_first_name():
    model = Net()
    model.blocks[2].fc = model.blocks[0].fc
    ms.attach(model, mode := Names(), "blocks.2")
    model(inputs())
    assert mode.seen == ["blocks.0.fc"]


def test_the_model_looks_the_same():
    model, plain = Net(), Net()
    ms.attach(model, Times())
    assert repr(model) == repr(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert_close(model.state_dict(), plain.state_dict())


def saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    return file.getvalue()


def reloaded(model):
    return torch.load(io.BytesIO(saved(model)), weights_only=False)


def test_remove_leaves_no_trace():
    gc.collect()  # Another test's model may still have a mode attached.
    model, mode = Net(), Times()
    model.blocks[0].forward = own = partial(F.dropout, p=0.0)
    before = saved(model), vars(CheckpointFunction)["forward"]
    with ms.attach(model, mode) as handle:
        model(inputs())
    handle.remove()
    assert (saved(model), vars(CheckpointFunction)["forward"]) == before
    assert model.blocks[0].forward is own
    references = weakref.ref(model), weakref.ref(mode)
    del model, mode, handle
    assert [reference() for reference in references] == [None, None]


def test_it_can_be_removed_from_under_someone_elses_wrapper():
    block = Block()
    handle = ms.attach(block, Times(), "")
    block.forward = lambda x, inner=block.forward: inner(x) + 1
    assert_close(block(inputs()), torch.sin(block.fc(inputs()) * 3) + 1)
    handle.remove()
    assert_close(block(inputs()), torch.sin(block.fc(inputs())) + 1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
@pytest.mark.parametrize("make_mode", [Times, PlainTimes])
def test_a_copy_has_its_own_weights_mode_and_handle(duplicate, make_mode):
    model, mode = Net(), make_mode()
    mode.model = model
    handle = ms.attach(model, mode, "blocks.*")
    copied, copied_handle = duplicate((model, handle))
    block = duplicate(model.blocks[1])
    nn.init.zeros_(model.blocks[1].fc.weight)
    mode.k = 5.0
    handle.remove()
    assert_close(results(copied), results(by_hand(*EVERYWHERE[1:])))
    assert_close(block(inputs()), copied.blocks[1](inputs()))
    copied_handle.remove()
    assert_close(results(copied), results(Net()))


def test_a_replica_as_data_parallel_makes_them_runs_its_own_weights():
    block = Block()
    ms.attach(block, Times())
    replica = block._replicate_for_data_parallel()
    replica.fc = nn.Identity()
    assert_close(replica(inputs()), torch.sin(inputs() * 3))


def test_choosing_only_modules_that_never_run_gets_a_warning():
    with pytest.warns(UserWarning, match="out_proj of nn.MultiheadAttention, which never runs"):
        ms.attach(nn.TransformerEncoderLayer(4, 2, 4), Names(), where="*.out_proj").remove()


def test_layers_that_fx_takes_out_of_a_chosen_module_get_a_warning():
    net = nn.Sequential(Block())
    with ms.attach(net, Times(), where="0"), pytest.warns(UserWarning, match="torch.fx keeps"):
        torch.fx.symbolic_trace(net)
