import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import modestack as ms
from helpers.addressed import ADDRESSES, Net, inputs, no_syncs
from modestack.modes import CheckFinite, Patch, Trace

pytestmark = pytest.mark.filterwarnings("error:.*Patch")


def gradients(net, x, scope, passes=1):
    x = x.clone().requires_grad_()
    with scope:
        loss = net(x)
    for _ in range(passes):
        loss.backward(retain_graph=True)
    return loss, x.grad, [parameter.grad for parameter in net.parameters()]


def edit(result):
    return result.sin() + result + 0.5  # Its own `add`s must not be taken for the model's.


def by_hand(device, *addresses, passes=1):
    net = Net().to(device)
    net.blocks[1].edits = dict.fromkeys(addresses, edit)
    return gradients(net, inputs(device), ms.use(), passes)


@pytest.mark.parametrize("address", ["relu[0]", "add[0]", "softmax[0]", "add[1]"])
def test_results_and_gradients_are_those_of_an_edited_model(ms_device, address):
    net, x = Net().to(ms_device), inputs(ms_device)
    with no_syncs(ms_device):
        actual = gradients(net, x, Patch({f"blocks.1:{address}": edit}))
    torch.testing.assert_close(actual, by_hand(ms_device, address))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["installed", "ms.checkpoint", "attached"])
def test_gradients_are_right_under_a_checkpoint(ms_device, request, how, reentrant):
    if how == "installed":
        request.getfixturevalue("installed")
    run = partial(ms.checkpoint if how == "ms.checkpoint" else checkpoint, use_reentrant=reentrant)
    net, patch = Net(run).to(ms_device), Patch({"*.1:relu[0]": edit, "blocks.1:add[1]": edit})
    scope = ms.attach(net, patch, where="blocks.*") if how == "attached" else patch
    expected = by_hand(ms_device, "relu[0]", "add[1]", passes=2)
    torch.testing.assert_close(gradients(net, inputs(ms_device), scope, passes=2), expected)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("module", ["", "<outside>"])
def test_a_checkpoint_in_the_middle_of_a_run_counts_on_from_there(ms_device, module, reentrant):
    def chain(x):
        run = partial(ms.checkpoint, use_reentrant=reentrant)
        return run(lambda x: run(torch.sin, x.sin()).sin(), x.sin()).sin().sum()

    net, x = nn.Module(), inputs(ms_device).requires_grad_()
    net.forward = chain
    with Patch({f"{module}:sin[2]": torch.exp}):
        loss = chain(x) if module else net(x)
    loss.backward(retain_graph=True)
    loss.backward()
    (expected,) = torch.autograd.grad(x.sin().sin().sin().exp().sin().sin().sum(), x)
    torch.testing.assert_close(x.grad, 2 * expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_that_would_miss_the_patch_is_reported(reentrant):
    net, x = Net(partial(checkpoint, use_reentrant=reentrant)), inputs().requires_grad_()
    with pytest.warns(UserWarning, match="gradients will be wrong"):
        with Patch({"blocks.1:add[0]": edit}):
            net(x)
    with Patch({":sum[0]": edit}):
        net(x)


@pytest.mark.parametrize("case", ["after ours", "around ours", "beside an attached mode"])
def test_no_other_checkpoint_or_mode_hides_that_report(case):
    net, x = Net(), inputs().requires_grad_()
    torchs = partial(checkpoint, use_reentrant=False)
    with ms.attach(Net(), ms.Mode()) if case == "beside an attached mode" else ms.use():
        with Patch({"blocks.1:add[0]": edit}):
            if case == "after ours":
                ms.checkpoint(net, x)
            with pytest.warns(UserWarning, match="gradients will be wrong"):
                torchs(partial(ms.checkpoint, net) if case == "around ours" else net, x)


def test_a_checkpoint_that_hooks_start_is_reported_too():
    from torch.distributed._composable import checkpoint as composable

    net = Net()
    composable(net.blocks[1])
    with pytest.warns(UserWarning, match="gradients will be wrong"):
        with Patch({"blocks.1:add[0]": edit}):
            net(inputs())


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def test_a_patch_that_a_functions_own_backward_would_miss_is_reported():
    x = torch.ones(1, requires_grad=True)
    with Patch({"*:mul[*]": lambda result: result + 2}):
        with pytest.warns(UserWarning, match="inside Square.*gradients will be wrong"):
            Square.apply(x)
        assert Square.apply(x.detach()) == 3
        with torch.no_grad():
            assert Square.apply(x) == 3


def test_gradients_reach_what_the_patch_brings_in():
    scale = torch.ones((), requires_grad=True)
    with Patch({":pow[0]": lambda result: result * scale}):
        loss = Net()(inputs())
    torch.testing.assert_close(torch.autograd.grad(loss, scale)[0], Net()(inputs()))


def test_each_run_of_a_module_is_patched_and_a_pattern_takes_many():
    net, seen = Net(), []
    with Patch({"blocks.*:softmax[0]": lambda result: seen.append(result) or result}):
        net(inputs()), net(inputs())
    assert len(seen) == 4


def test_the_function_may_write_into_its_argument_and_the_model_into_its_result():
    def zero_first(result):
        result[0] = 0
        return result

    x, kept = torch.ones(3, requires_grad=True), torch.full((3,), 5.0)
    patches = {"*:view[0]": zero_first, "*:exp[0]": zero_first, "*:neg[0]": lambda _: kept}
    with Patch(patches):
        x.view(3).exp().sum().backward()
        assert x.neg().add_(1).tolist() == [6] * 3
    assert (x.tolist(), kept.tolist()) == ([1] * 3, [5] * 3)
    torch.testing.assert_close(x.grad, torch.tensor([0, 1, 1]) * torch.e)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("add", "x += 1", [0, 30]),
        ("add", "x[:1].add_(1)", [0, 2]),
        ("relu", "F.relu(x, True)", [0, 20]),
        ("setitem", "x[0] = 3", [30, 20]),
        ("mul", "x.mul_(x)", [10, 40]),
        ("neg", "x = x.detach(); torch.neg(x, out=x)", [10, -20]),
        ("unsqueeze", "x.unsqueeze_(0)", [[-10, 20]]),
        ("_foreach_neg", "torch._foreach_neg_([x])", [10, -20]),
    ],
)
def test_an_in_place_call_leaves_the_patch_in_its_target(name, source, expected, trains):
    names = {"x": torch.tensor([-1.0, 2.0], requires_grad=trains) * 1, "F": F, "torch": torch}
    scale = (lambda xs: [x * 10 for x in xs]) if "foreach" in name else (lambda x: x * 10)
    with Patch({f"<outside>:{name}[0]": scale}):
        exec(source, names)
    assert names["x"].tolist() == expected


def test_a_call_with_several_results_keeps_its_fields():
    with Patch({"*:max[0]": lambda result: (result.values * 2, result.indices)}):
        found = torch.tensor([1.0, 3.0]).max(0)
    assert (found.values.item(), found.indices.item()) == (6, 1)


def test_tools_agree_on_addresses_in_any_order():
    first, second = Patch({"blocks.1:add[0]": edit}), Patch({"blocks.1:add[1]": edit})
    for order in (1, -1):
        trace, net, x = Trace(), Net(), inputs()
        with ms.use(*[trace, CheckFinite(), first, second][::order]):
            loss = net(x)
        torch.testing.assert_close(loss, by_hand("cpu", "add[0]", "add[1]")[0])
        assert list(trace) == ADDRESSES


def test_an_address_that_never_came_up_is_reported_by_each_block():
    patch, net = Patch({"blocks.1:add[0]": edit, "blocks.2:add[0]": edit}), Net()
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"^'blocks\.2:add\[0\]' never came up") as caught:
            with patch:
                net(inputs())
        assert "The nearest are 'blocks." in str(caught[0].message)
        assert (len(caught), caught[0].filename) == (1, __file__)
    with pytest.raises(ZeroDivisionError), patch:
        raise ZeroDivisionError
    with pytest.raises(UserWarning), patch:
        pass
    assert ms.stack() == ()


def test_an_attached_patch_reports_when_it_is_removed_and_survives_a_copy():
    net = Net()
    handle = ms.attach(net, Patch({"blocks.1:add[0]": edit, "typo": edit}), where="blocks.*")
    for each in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        torch.testing.assert_close(each(inputs()), by_hand("cpu", "add[0]")[0])
    with pytest.warns(UserWarning, match="^'typo' never came up"):
        handle.remove()


def test_compiled_code_is_patched_and_traced_as_eager_code_is():
    torch.compiler.reset()
    net, x = torch.compile(Net(), backend="eager"), inputs()
    net(x)
    for _ in range(2):
        with Patch({"blocks.1:add[0]": edit}):
            loss = net(x)
        torch.testing.assert_close(loss, by_hand("cpu", "add[0]")[0])
        with Trace() as trace:
            net(x)
        assert list(trace) == ADDRESSES


def test_mistakes_get_clear_errors():
    x = torch.ones(2)
    with pytest.raises(TypeError, match="takes a dict"):
        Patch("fc:linear[0]")
    with pytest.raises(TypeError, match="lambda result: value"):
        Patch({"fc:linear[0]": x})
    with pytest.raises(TypeError, match="pattern"):
        Patch({torch.sin: edit})
    with pytest.raises(TypeError, match="returned a NoneType"), Patch({"*": lambda _: None}):
        x.sin()
    with pytest.raises(ValueError, match=r"keep the shape \(2,\)"), Patch({"*": torch.sum}):
        x.sin_()
    assert ms.stack() == ()
