import gc
import math
import pickle
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import modestack as ms
from modestack.modes import CheckFinite


class Length(nn.Module):
    def forward(self, x):
        self.site = f"{__file__}:{sys._getframe().f_lineno + 1}"
        return x.pow(2).sum().sqrt()


def zeros(device="cpu", **options):
    return torch.zeros(3, device=device, requires_grad=True, **options)


def model():
    return nn.Sequential(nn.Identity(), Length())


@pytest.mark.parametrize("how", ["inside", "after", "attached"])
def test_the_forward_call_its_module_and_its_line_are_named(ms_device, how):
    net, x = model(), zeros(ms_device)
    with pytest.raises(FloatingPointError) as caught:
        with ms.attach(net, CheckFinite(), where="1") if how == "attached" else CheckFinite():
            loss = net(x)
            if how == "inside":
                loss.backward()
        loss.backward()
    assert str(caught.value) == (
        f"{'Tensor.backward' if how == 'inside' else 'Backward'} made NaN from an infinity, in the "
        f"backward of Tensor.pow (1:pow[0]), at {net[1].site}. Before that it made inf from finite "
        f"inputs, in the backward of Tensor.sqrt (1:sqrt[0]), at {net[1].site}"
    )
    assert x.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_has_the_same_addresses(ms_device, installed, reentrant):
    class Twice(nn.Module):
        def forward(self, x):
            one = (x + 1).sqrt()
            return checkpoint(lambda x: x.pow(2).sqrt(), x, use_reentrant=reentrant) + one

    with pytest.raises(FloatingPointError, match=r"Tensor\.sqrt \(:sqrt\[1\]\)"), CheckFinite():
        Twice()(zeros(ms_device)).sum().backward()
    with CheckFinite(ignore=":sqrt[1]"):
        Twice()(zeros(ms_device)).sum().backward()


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / ctx.saved_tensors[0]


def penalty(x):
    (gradient,) = torch.autograd.grad(x.abs().pow(1.5).sum(), x, create_graph=True)
    return gradient


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: (x + 1).acos() * 0, "Tensor.acos"),
        (lambda x: torch.where(x > 0, x.log(), 0), "Tensor.log"),
        (lambda x: x.clone()[:2].sqrt_().view(2, 1).T * 0, "Tensor.sqrt_"),
        (lambda x: (x * torch.full_like(x, math.nan)).nan_to_num(), "came from its inputs"),
        (lambda x: x.sqrt() - x.clone().sqrt() + x.sqrt().pow(2), "Tensor.sqrt"),
        (lambda x: (y := x + 0).sqrt() - y.sqrt(), "Tensor.sqrt"),
        (Root.apply, "Root, the Function that calls Tensor.sqrt"),
        (penalty, "PowBackward0, a node that torch.autograd.grad made"),
    ],
)
def test_each_way_to_a_nan_gradient_raises(ms_device, function, named):
    plain = zeros(ms_device)
    function(plain).sum().backward()
    assert plain.grad.isnan().any()
    with CheckFinite():
        loss = function(zeros(ms_device)).sum()
    with pytest.raises(FloatingPointError, match=named):
        loss.backward()


def test_a_graph_from_before_the_block_and_a_gradient_in_its_middle_are_checked():
    middle = zeros() * 2
    loss = Length()(middle)
    with CheckFinite():
        with pytest.raises(FloatingPointError, match=r"^torch\.autograd\.grad .* SqrtBackward0"):
            torch.autograd.grad(loss, middle)


def test_a_nan_that_never_reaches_a_gradient_is_harmless():
    x = zeros()
    with CheckFinite():
        Length()(x.masked_fill(x == 0, 0)).backward()
        (x * 2).backward(torch.full((3,), math.nan))


def test_an_infinite_gradient_raises_only_on_request():
    with CheckFinite():
        zeros().sqrt().sum().backward()
    with pytest.raises(FloatingPointError, match="made inf from finite"), CheckFinite(inf=True):
        zeros().sqrt().sum().backward()


@pytest.mark.parametrize("ignore", ["1:sqrt[0]", ["other", "*:pow*"]])
def test_ignore_skips_an_address_in_both_directions(ignore):
    with pickle.loads(pickle.dumps(CheckFinite(ignore=ignore))):
        model()(zeros()).backward()
        with pytest.raises(FloatingPointError) as caught:
            torch.zeros(1) / 0
    assert caught.value.__notes__ == ["Its address is <outside>:div[0]."]
    with CheckFinite(ignore="<outside>:log[1]"):
        torch.ones(1).log().sub(1).log()


@pytest.mark.parametrize("fused", [False, True])
def test_a_mask_of_minus_infinity_excuses_no_nan(ms_device, fused):
    def attend(query):
        if fused:
            return F.scaled_dot_product_attention(query, query, query, attn_mask=mask)
        return (query @ query.mT + mask).softmax(-1) @ query

    mask = torch.full((3, 3), -math.inf, device=ms_device).triu(1)
    query = torch.ones(1, 3, 2, device=ms_device, requires_grad=True)
    with CheckFinite(inf=True):
        attend(query).sum().backward()
    match = "hold an infinity" + ("" if fused else ".*latest call to make one was Tensor.matmul")
    with pytest.raises(FloatingPointError, match=match), CheckFinite():
        attend(query * 1e30)


@pytest.mark.parametrize("how", ["block", "attached"])
@pytest.mark.filterwarnings("error:.*loss scaler")
def test_a_loss_scaler_may_overflow_until_it_finds_its_scale(ms_device, how):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)).to(ms_device)
    optimizer, x = torch.optim.AdamW(net.parameters()), torch.randn(8, 4).to(ms_device)
    scaler = torch.amp.GradScaler(ms_device.type, init_scale=2.0**21, backoff_factor=1 / 8)
    with CheckFinite() if how == "block" else ms.attach(net, CheckFinite(), where=nn.Linear):
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast(ms_device.type, torch.float16):
                loss = net(x).float().pow(2).mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
    assert 2.0**6 < scaler.get_scale() < 2.0**21
    with pytest.raises(FloatingPointError), CheckFinite():
        Length()(zeros(ms_device, dtype=torch.float16)).backward()


BY_HAND = [
    lambda weight: torch.no_grad()(weight.sub_)(weight.grad),
    lambda weight: weight.data.sub_(weight.grad),
    lambda weight: weight.detach().view(-1).sub_(weight.grad),
    lambda weight: setattr(weight, "data", weight.data - weight.grad),
]


@pytest.mark.filterwarnings("ignore:.*loss scaler")
@pytest.mark.parametrize(
    "update",
    [
        lambda weight: torch.optim.SGD([weight]).step(),
        lambda weight: torch.optim.Adam([weight], foreach=True).step(),
        *BY_HAND,
    ],
)
def test_a_nan_that_got_past_backward_stops_at_the_weights(update):
    weight = nn.Parameter(torch.zeros(3, dtype=torch.float16))
    with CheckFinite():
        # This looks like a scaled loss, but no step is skipped.
        (Length()(weight) * 100).backward()
        with pytest.raises(FloatingPointError, match=r"NaN into weights.*Tensor\.sqrt"):
            update(weight)


class OldSGD(torch.optim.Optimizer):
    def __init__(self, weight, update):
        super().__init__([weight], {})
        self.update = partial(update, weight)

    def step(self):
        self.update()


@pytest.mark.parametrize("update", BY_HAND)
def test_an_optimizer_that_goes_through_data_is_stopped_too(ms_device, update):
    weight = nn.Parameter(zeros(ms_device))
    weight.grad = torch.full_like(weight, math.nan)
    with CheckFinite(), pytest.raises(FloatingPointError, match="NaN into weights"):
        OldSGD(weight, update).step()


def test_a_nan_in_float16_is_reported_if_there_is_no_loss_scaler(ms_device, monkeypatch):
    # The scalers of earlier tests may not have been collected yet.
    monkeypatch.setattr(torch.amp.GradScaler, "is_enabled", lambda scaler: False)
    net = model()
    with ms.attach(net, CheckFinite()), pytest.warns(RuntimeWarning, match=r"1:sqrt\[0\]"):
        (net(zeros(ms_device, dtype=torch.float16)) * 100).backward()


def test_a_view_that_was_made_without_gradients_may_be_read_after_its_base_has_changed():
    base = zeros() + 1
    with torch.no_grad():
        view = base[:2]
    base.mul_(3)
    with CheckFinite(), torch.no_grad():
        assert view.contiguous().tolist() == [3, 3]


def test_its_hooks_keep_nothing_alive():
    gc.disable()
    try:
        with CheckFinite():
            hidden = zeros().exp()
            loss, saved = hidden.sin().sum(), weakref.ref(hidden.untyped_storage())
            del hidden, loss
            assert saved() is None
    finally:
        gc.enable()
