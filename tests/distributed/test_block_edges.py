"""Where `on_mesh` meets code that it does not see: later calls, scripts, subclasses, backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import modestack as ms
from helpers.one_process import compare, randomized, whole
from helpers.ranks import randn
from modestack.distributed import GatherWarning, on_mesh, shard

pytestmark = pytest.mark.ranks(2)
X = randn(3, 4, 7)


def test_a_loss_after_the_block_has_the_right_gradient_and_warns(ms_mesh):
    target = randn(3, 4, 7, seed=1).sigmoid()
    losses = F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy, F.soft_margin_loss
    for loss in losses:
        for dim in (1, 2):
            weight = randn(4, 4, 1).requires_grad_()
            with on_mesh(ms_mesh):
                out, y = F.conv1d(shard(X, dim), weight).sigmoid(), shard(target, dim)
                out = shard(out, dim)
            with pytest.warns(UserWarning, match="inside the on_mesh block") as caught:
                loss(out, y).backward()
            assert caught[-1].filename == __file__
            expected = torch.autograd.grad(loss(F.conv1d(X, weight).sigmoid(), target), weight)
            assert_close(weight.grad, expected[0])


def test_any_loss_that_is_left_unreduced_after_the_block_warns(ms_mesh):
    x, weight = X[..., :6], randn(4, 4, 1).requires_grad_()
    for loss in (F.l1_loss, lambda out, y: (out - y).norm(), lambda out, y: (out * y).sum()):
        with on_mesh(ms_mesh):
            out, y = F.conv1d(shard(x, 2), weight), shard(x, 2)
        with pytest.warns(UserWarning, match="one rank's part") as caught:
            found = torch.autograd.grad(loss(out, y), weight)
        assert [w.filename for w in caught] == [__file__]
        assert_close(found, torch.autograd.grad(loss(F.conv1d(x, weight), x), weight))


def test_a_regular_gradient_may_meet_a_sharded_one(ms_mesh):
    def func(x):
        y = x.sin()
        return torch.cat([F.linear(y, randn(7, 7)), y])

    plain, seed = X.clone().requires_grad_(), randn(6, 4, 7)
    with on_mesh(ms_mesh, strict="all"):
        x = shard(X, 1).requires_grad_()
        out = func(x)
    found = torch.autograd.grad(out, x, seed)[0]
    assert_close(whole(found), torch.autograd.grad(func(plain), plain, seed)[0])


def energy(x):
    return (x * x).sum() + x.mean(-1).square().sum()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_and_traced_code_gives_whole_results(ms_mesh):
    scripted = torch.jit.script(energy)
    for func in (scripted, scripted, scripted, torch.jit.trace(energy, X)):
        result, _ = compare(ms_mesh, func, X, -1, strict="all")
        assert_close(result.item(), energy(X).item())
    model = randomized(nn.Sequential(nn.Linear(7, 3), nn.Tanh()))
    with on_mesh(ms_mesh, strict=True):
        result = torch.jit.script(model)(shard(X, 0))
        found = torch.autograd.grad(result.sum(), model[0].weight)[0]
    assert result.placements[0].is_shard()
    assert_close(whole(found), torch.autograd.grad(model(X).sum(), model[0].weight)[0])


class Labelled(torch.Tensor):
    """As MONAI's `MetaTensor`, it has torch convert each result, and then labels those."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            result.label = "kept"
        return result


class Halved(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result / 2 if func is torch.Tensor.mul else result


def test_a_subclass_sees_its_call_and_the_result_is_a_dtensor(ms_mesh):
    for cls in (Labelled, Halved):
        for learns in (False, True):
            leaf = randn(4, 7).requires_grad_(learns)
            other = leaf.as_subclass(cls)

            def func(x, other=other):
                results = x * other, other - x, torch.cat([x, other[None]]), x.clone().mul_(other)
                return [
                    r if isinstance(r, DTensor) else r.as_subclass(torch.Tensor) for r in results
                ]

            result, _ = compare(ms_mesh, func, X, -1, strict="all")
            assert type(result) is DTensor and not vars(result)
            if learns:
                both, leaf.grad = leaf.grad, None
                compare(ms_mesh, lambda x: func(whole(x)), X, None)
                assert_close(both, leaf.grad)
    with on_mesh(ms_mesh):
        target = X.cos().as_subclass(Labelled)
        assert_close(whole(F.mse_loss(shard(target, 0) + 1, target)), X.new_ones(()))


def test_transforms_and_recurrent_layers_keep_a_sharded_batch(ms_mesh):
    class Output(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            out = self.layer(x)
            return out if isinstance(out, torch.Tensor) else (out[0], out[1][0])

    class Twice(Output):
        def forward(self, x):
            return self.layer(x, self.layer(x))

    window = torch.hann_window(8, dtype=torch.float64)

    def spectrum(x):
        return torch.stft(x, 8, window=window, return_complex=True)

    for size in (3, 1):
        rows = randn(size, 20)
        for func, x, dim in [
            (lambda x: spectrum(x).abs(), rows, 0),
            (lambda x: torch.istft(spectrum(x), 8, window=window), rows, 0),
            *(
                (randomized(Twice(c(20, 3))), rows, 0)
                for c in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)
            ),
            (randomized(Output(nn.LSTM(7, 2, batch_first=True))), X[:size], 0),
            (randomized(Output(nn.GRU(7, 2, bidirectional=True))), X[:, :size], 1),
        ]:
            result, _ = compare(ms_mesh, func, x, dim, strict="all")
            assert result.placements == (Shard(dim),)
    with pytest.warns(GatherWarning, match="stft"):
        compare(ms_mesh, lambda x: spectrum(x).abs(), rows, 1, strict=False)


class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, by_name):
        ctx.save_for_backward(x, weight)
        ctx.by_name = by_name
        return F.conv1d(x, weight, padding=1)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        if ctx.by_name:
            x_grad = nn.grad.conv1d_input(x.shape, weight, grad, padding=1)
        else:
            x_grad = F.conv_transpose1d(grad, weight, padding=1)
        return x_grad, nn.grad.conv1d_weight(x, weight.shape, grad, padding=1), None


class Custom(nn.Conv1d):
    def forward(self, x):
        return Convolve.apply(x, self.weight, self.by_name)


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: 1 / 0)


def test_a_convolution_in_a_users_backward_stays_sharded(ms_mesh):
    for by_name, dim, twice in [
        (False, -1, False),
        (True, -1, False),
        (True, 0, False),
        (True, -1, True),
    ]:
        layer = randomized(Custom(4, 2, 3, bias=False))
        layer.by_name = by_name
        _, traffic = compare(ms_mesh, layer, X, dim, strict="all", twice=twice)
        assert set(traffic.messages) <= {"send", "recv", "allreduce"}
    before = ms.stack()
    with on_mesh(ms_mesh), pytest.raises(ZeroDivisionError):
        Failing.apply(shard(X, -1).requires_grad_()).sum().backward()
    assert ms.stack() == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_names_install(ms_mesh, reentrant, recwarn):
    model = randomized(nn.Sequential(nn.Conv1d(4, 2, 3), nn.Tanh()))
    with on_mesh(ms_mesh):
        x = shard(X, -1).requires_grad_()
        loss = checkpoint(model, x, use_reentrant=reentrant).sum()
        with pytest.warns(UserWarning, match=r"Random numbers.*install\(\)"):
            checkpoint(F.dropout, x, use_reentrant=reentrant)
        ms.checkpoint(F.dropout, x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError) as caught:
        loss.backward()
    assert "modestack.install()" in str(caught.value)

    def with_a_block_of_its_own(x):
        with on_mesh(ms_mesh):
            return F.dropout(x)

    checkpoint(with_a_block_of_its_own, x, use_reentrant=reentrant)
    assert not [w for w in recwarn if "Random" in str(w.message)]
