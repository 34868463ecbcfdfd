"""on_mesh as a whole: plain tensors, ops with no rule, nesting, checkpoints and compilation."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import modestack as ms
from benchmarks.traffic import Traffic
from helpers.one_process import compare, randomized, whole
from helpers.ranks import grid, randn
from modestack.distributed import on_mesh, shard

pytestmark = pytest.mark.filterwarnings("ignore:on_mesh has no sharding rule")
two_ranks = pytest.mark.ranks(2)


def reversal(name):
    """An operator that nobody has written a sharding rule for, and one for its backward."""

    @torch.library.custom_op(f"mesh_tests::{name}_backward", mutates_args=())
    def backward(x: torch.Tensor) -> torch.Tensor:
        return x.flip(-1)

    @torch.library.custom_op(f"mesh_tests::{name}", mutates_args=())
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.flip(-1)

    forward.register_autograd(lambda ctx, grad: backward(grad))
    return forward


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm2d(2), nn.Linear(2, 3)
        self.scale = nn.Parameter(torch.ones(2, 1, 1))

    def body(self, x):
        return F.hardswish(self.norm(x) * self.scale.tanh()).cumsum(-1)

    def forward(self, x):
        return F.cross_entropy(self.head(self.body(x).mean((2, 3))), torch.tensor([0, 2, 1]))


STAY_SHARDED = {
    "hardswish": F.hardswish,
    "prelu": lambda x: F.prelu(x, randn(4).requires_grad_()),
    "chunk with an unused output": lambda x: x.chunk(2, 1)[0],
    "unbind with an unused output": lambda x: x.unbind(0)[1],
    "slice": lambda x: x[1:, ::2],
    "softmax": lambda x: x.softmax(1),
    "glu": lambda x: F.glu(x, 1),
    "cat with a plain tensor": lambda x: torch.cat([x, randn(3, 1, 7)], 1),
    "permute": lambda x: x.permute(2, 0, 1).contiguous().flatten(1),
    "normalize": lambda x: F.normalize(x, dim=1),
}

MAY_GATHER = {
    "prod": lambda x: x.prod(),
    "prod of a dim": lambda x: x.prod(-1),
    "slice of the sharded dim": lambda x: x[..., 1:6],
    "chunk of the sharded dim": lambda x: x.chunk(3, -1)[1],
    "flatten": lambda x: x.flatten(1).relu_(),
    "boolean mask": lambda x: x[x > 0],
    "variance": lambda x: x.var(-1),
    "max with indices": lambda x: tuple(x.max(-1)),
    "attention": lambda x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", STAY_SHARDED)
def test_ops_that_need_no_neighbour_stay_sharded(ms_mesh, name):
    result, traffic = compare(ms_mesh, STAY_SHARDED[name], randn(3, 4, 7), -1)
    assert result.placements[0].is_shard()
    assert traffic.bytes.total() <= 64
    x = randn(3, 4, 7)
    with torch.inference_mode(), on_mesh(ms_mesh, strict=True):
        assert_close(whole(STAY_SHARDED[name](shard(x, -1))), STAY_SHARDED[name](x))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", MAY_GATHER)
@sdpa_kernel(SDPBackend.MATH)  # The fused kernels have no double backward.
def test_ops_across_shards_equal_one_process(ms_mesh, name):
    compare(ms_mesh, MAY_GATHER[name], randn(3, 4, 7), -1, strict=False, twice=True)
    x = randn(3, 4, 7)
    with torch.inference_mode(), on_mesh(ms_mesh):
        actual, expected = MAY_GATHER[name](shard(x, -1)), MAY_GATHER[name](x)
        assert_close(
            *(map(whole, (actual[0], expected[0]) if name != "prod" else (actual, expected)))
        )


@two_ranks
def test_is_same_size_and_equal_look_at_the_whole(ms_mesh):
    with on_mesh(ms_mesh, strict=True):
        x, changed = shard(randn(3, 4), 0), randn(3, 4)
        changed[2, 3] = 0
        assert x.is_same_size(shard(changed, 1)) and not x.is_same_size(randn(2, 4))
        assert torch.equal(x, randn(3, 4)) and not torch.equal(x, changed)


@two_ranks
def test_an_op_with_no_rule_gathers_and_warns_once_for_a_line(ms_mesh):
    op = reversal("warned")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            compare(ms_mesh, lambda x: op(x) * x, randn(2, 5), 1, strict=False)
    named = [str(w.message).split()[6] for w in caught if "on_mesh" in str(w.message)]
    assert named == ["mesh_tests.warned.default", "mesh_tests.warned_backward.default"]


@two_ranks
def test_strict_raises_instead_forward_and_backward(ms_mesh):
    op = reversal("refused")
    with on_mesh(ms_mesh, strict=True):
        x = shard(randn(2, 5), 1).requires_grad_()
        with Traffic() as traffic, pytest.raises(NotImplementedError, match="refused"):
            op(x)
        assert not traffic.messages
        loss = (op(shard(randn(2, 5), None).requires_grad_()) * x).sum()
    with pytest.raises(NotImplementedError, match="refused_backward"):
        loss.backward()
    assert torch._C._len_torch_dispatch_stack() == 0


@two_ranks
def test_the_innermost_block_decides(ms_mesh):
    op, before = reversal("nested"), ms.stack()
    with on_mesh(ms_mesh, strict=True):
        compare(ms_mesh, randomized(Net()), randn(3, 2, 2, 5), -1, strict=False)
        compare(ms_mesh, op, randn(2, 5), 1, strict=False)
        with pytest.raises(NotImplementedError):
            op(shard(randn(2, 5), 1))
    assert [layer.opened_at for layer in ms.stack()] == [layer.opened_at for layer in before]


@pytest.mark.ranks(4)
def test_a_sub_mesh_talks_only_to_its_own_ranks(ms_mesh):
    row = grid()["columns"]
    x = randn(3, 2, 2, 5, seed=dist.get_rank() // 2)
    for _ in range(1 + dist.get_rank() // 2):
        compare(row, randomized(Net()), x, -1)
        with on_mesh(row, check=True):
            assert torch.equal(shard(x, -1) + torch.rand(()) * 0, x)


@two_ranks
def test_check_names_the_tensor_that_differs(ms_mesh):
    model = randomized(Net())
    with on_mesh(ms_mesh, check=True):
        x = shard(randn(3, 2, 2, 5), -1)
        model(x)
        x + torch.full((5,), torch.nan)
        with pytest.raises(RuntimeError, match=r"argument 1 of add, with shape \(5,\)"):
            x + torch.full((5,), dist.get_rank())
        model.head.bias.data[0] += dist.get_rank()
        with pytest.raises(RuntimeError, match=r"Net\.head\.bias .* differs between ranks"):
            model(x)


@two_ranks
def test_the_default_device_inside_is_the_ranks_own(ms_mesh):
    with ms.device("meta"):
        with on_mesh(ms_mesh):
            assert torch.empty(1).device.type == ms_mesh.device_type
        assert torch.empty(1).is_meta


def test_a_mesh_is_required():
    with pytest.raises(TypeError, match="DeviceMesh"):
        on_mesh("cpu")


@two_ranks
def test_a_users_mode_overrides_a_handler(ms_mesh):
    class Doubled(ms.Mode):
        @ms.handles(torch.mean)
        def mean(self, call):
            return call.proceed() * 2

    with on_mesh(ms_mesh), Doubled():
        doubled = shard(randn(5), 0).mean()
    assert doubled.item() == pytest.approx(2 * randn(5).mean().item())


@two_ranks
def test_a_users_autograd_function_is_routed_in_backward_too(ms_mesh):
    class Centred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return (x - x.mean(0)) * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return (grad - grad.mean(0)) * weight, (grad * (x - x.mean(0))).sum(0)

    class Layer(nn.Linear):
        def forward(self, x):
            return Centred.apply(x, self.bias)

    compare(ms_mesh, randomized(Layer(1, 3)), randn(5, 3), 0)


@two_ranks
@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("placement", [None, Replicate(), Shard(0)], ids=str)
def test_training_inside_the_block(ms_mesh, placement, foreach):
    def train(x, placement):
        layer = randomized(nn.Linear(4, 3))
        for name, value in layer.state_dict().items() if placement else ():
            setattr(layer, name, nn.Parameter(distribute_tensor(value, ms_mesh, [placement])))
        optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, foreach=foreach)
        for _ in range(2):
            optimizer.zero_grad()
            layer(x).square().mean().backward()
            nn.utils.clip_grad_norm_(layer.parameters(), 0.5, foreach=foreach)
            optimizer.step()
        return [whole(p) for p in layer.parameters()]

    expected = train(randn(5, 4), None)
    with on_mesh(ms_mesh, strict=True):
        assert_close(train(shard(randn(5, 4), 0), placement), expected)


@two_ranks
def test_autograd_grad_keeps_plain_inputs_plain(ms_mesh):
    weight, x = randn(5).requires_grad_(), randn(2, 5)
    with on_mesh(ms_mesh):
        (grad,) = torch.autograd.grad((shard(x, 1) * weight).sum(), weight)
    assert not isinstance(grad, DTensor)
    assert_close(grad, x.sum(0))


@two_ranks
def test_double_backward_through_a_model(ms_mesh):
    compare(ms_mesh, randomized(Net()), randn(3, 2, 2, 5), -1, strict=False, twice=True)


@two_ranks
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_recomputes_on_the_mesh(ms_mesh, reentrant):
    class Checkpointed(Net):
        def body(self, x):
            return ms.checkpoint(super().body, x, use_reentrant=reentrant)

    compare(ms_mesh, randomized(Checkpointed()), randn(3, 2, 2, 5), -1)


@pytest.mark.ranks(2, timeout=300)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_models_equal_one_process(ms_mesh, backend):
    class Compiled(Net):
        def forward(self, x):
            forward = super().forward
            return (torch.compile(forward, backend=backend) if isinstance(x, DTensor) else forward)(
                x
            )

    torch.compiler.reset()
    for width in (5, 6):
        compare(ms_mesh, randomized(Compiled()), randn(3, 2, 2, width), -1)


@two_ranks
def test_a_block_prints_its_options_and_a_fingerprint_tells_them_apart(ms_mesh):
    def key(**options):
        with on_mesh(ms_mesh, **options):
            return ms.fingerprint()

    assert key() == key() != key(strict=True)
    assert repr(on_mesh(ms_mesh, check=True)).endswith("check=True, strict=False)")
