"""The rest of torch under an accelerator default, beside the same code with no default."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import distributions as D
from torch import nn
from torch.nn.utils import rnn

import modestack as ms


@pytest.mark.parametrize("lengths", [[3, 2], [1, 3]])
def test_packing_takes_lengths_from_the_default_device(lengths, default, as_on_cpu):
    lstm = nn.LSTM(1, 2, device="cpu")

    def run():
        x = torch.arange(6.0).view(3, 2, 1).requires_grad_()
        packed = rnn.pack_padded_sequence(x, torch.tensor(lengths), enforce_sorted=lengths[0] == 3)
        output, _ = rnn.pad_packed_sequence(copy.deepcopy(lstm).to(x.device)(packed)[0])
        output.sum().backward()
        return output, x.grad

    assert as_on_cpu(run)[0].device == default


@pytest.mark.parametrize("where", [None, "cpu"])
def test_sequences_pack_and_pad(where, as_on_cpu):
    def run():
        sequences = [torch.arange(float(n), device=where) for n in (2, 3)]
        return rnn.unpack_sequence(rnn.pack_sequence(sequences, enforce_sorted=False))

    as_on_cpu(run)
    as_on_cpu(lambda: rnn.unpad_sequence(torch.ones(3, 2), torch.tensor([3, 2])))


def test_split_points_may_be_on_the_default_device(as_on_cpu):
    as_on_cpu(lambda: torch.arange(5).tensor_split(torch.tensor([1, 3])))
    as_on_cpu(
        lambda: torch.tensor_split(input=torch.ones(4), tensor_indices_or_sections=torch.tensor(2))
    )


def test_random_state_is_saved_and_restored(default):
    torch.manual_seed(0)
    with torch.random.fork_rng([default.index], device_type=default.type):
        first = torch.rand(3)
    torch.set_rng_state(torch.get_rng_state())
    assert torch.equal(torch.rand(3), first)


DISTRIBUTIONS = {
    "Beta": lambda p: D.Beta(p, 2.0),
    "Binomial": lambda p: D.Binomial(5, p),
    "Categorical": D.Categorical,
    "ContinuousBernoulli": D.ContinuousBernoulli,
    "Dirichlet": D.Dirichlet,
    "Gamma": lambda p: D.Gamma(p, 1.0),
    "GeneralizedPareto": lambda p: D.GeneralizedPareto(0.0, p, p),
    "Gumbel": lambda p: D.Gumbel(0.0, p),
    "Kumaraswamy": lambda p: D.Kumaraswamy(p, 1.0),
    "LKJCholesky": lambda p: D.LKJCholesky(3, p),
    "LowRankMultivariateNormal": lambda p: D.LowRankMultivariateNormal(p, p[:, None], p),
    "Multinomial": lambda p: D.Multinomial(4, p),
    "MultivariateNormal": lambda p: D.MultivariateNormal(p, p.diag()),
    "NegativeBinomial": lambda p: D.NegativeBinomial(3, p),
    "RelaxedOneHotCategorical": lambda p: D.RelaxedOneHotCategorical(p[0] * 9, p),
    "StudentT": lambda p: D.StudentT(p + 3),
    "VonMises": lambda p: D.VonMises(p, 1.0),
    "Wishart": lambda p: D.Wishart(p[0] + 5, p.diag()),
}


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("where", [None, "cpu"])
@pytest.mark.parametrize("make", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_distributions_follow_their_parameters(make, where, default):
    parameters = torch.tensor([0.2, 0.3, 0.5], device=where)
    torch.manual_seed(0)
    with ms.suspend_all():
        reference = make(parameters.cpu())
    distribution = make(parameters)
    value = distribution.sample((2,))
    assert value.device == parameters.device
    for ask in (lambda d, v: d.log_prob(v), lambda d, v: d.entropy(), lambda d, v: d.variance):
        with ms.suspend_all():
            try:
                expected = ask(reference, value.cpu())
            except NotImplementedError:
                continue
        actual, expected = ask(distribution, value), expected.to(parameters.device)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


OPTIMIZERS = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"


@pytest.mark.parametrize("where", [None, "cpu"])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_optimizers_keep_their_state_where_they_would_with_no_default(
    name, foreach, where, default
):
    def train():
        weight = nn.Parameter(torch.arange(4.0, device=where or default))
        optimizer = getattr(torch.optim, name)([weight], lr=0.1, foreach=foreach)
        for _ in range(2):
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            weight.sin().sum().backward()
            optimizer.step()
        return weight, optimizer.state_dict()["state"]

    with ms.suspend_all():
        expected = train()
    torch.testing.assert_close(train(), expected)


def test_step_counts_stay_on_the_host_below_other_modes_but_closures_do_not(default):
    class Passing(ms.Mode):
        def fallback(self, call):
            return call.proceed()

    @ms.use(Passing())
    def closure():
        assert torch.zeros((), dtype=torch.float).device == default
        weight.sum().backward()

    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.RMSprop([weight])
    with Passing(), torch.overrides.BaseTorchFunctionMode(), Passing():
        optimizer.step(closure)
    assert optimizer.state[weight]["step"].is_cpu


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "round_trip",
    [
        saved_and_loaded,
        lambda value: saved_and_loaded(value, _use_new_zipfile_serialization=False),
        lambda value: pickle.loads(pickle.dumps(value)),
        copy.deepcopy,
    ],
)
def test_tensors_come_back_where_they_were(round_trip, default):
    host = torch.eye(2, device="cpu")
    values = [torch.ones(2), nn.Parameter(torch.ones(2)), host, host.to_sparse()]
    values += [torch.get_rng_state()]
    torch.testing.assert_close(round_trip(values), values)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_batches_arrive_from_workers_on_the_cpu(default):
    sparse = torch.eye(2, device="cpu").to_sparse()
    (batch,) = torch.utils.data.DataLoader([sparse], batch_size=None, num_workers=1)
    torch.testing.assert_close(batch, sparse)


def test_checkpoint_staging_buffers_are_on_the_host(default, tmp_path):
    state = {"weight": torch.ones(2), "step": torch.tensor(3)}
    staged = dcp.FileSystemWriter(tmp_path, cache_staged_state_dict=True).stage(state)
    assert all(tensor.is_cpu for tensor in staged.values())
    torch.testing.assert_close(staged, state, check_device=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_converts_on_the_host(default, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save, torch_save_to_dcp

    dcp.save({"weight": torch.arange(3)}, checkpoint_id=tmp_path / "a")
    dcp_to_torch_save(tmp_path / "a", tmp_path / "file")
    assert torch.load(tmp_path / "file")["weight"].is_cpu
    torch_save_to_dcp(tmp_path / "file", tmp_path / "b")
    state = {"weight": torch.zeros(3, dtype=torch.long)}
    dcp.load(state, checkpoint_id=tmp_path / "b")
    torch.testing.assert_close(state["weight"], torch.arange(3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_a_sharded_model_and_its_optimizer_resume(save, default, ms_mesh, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.tensor import Shard, distribute_tensor

    def build(scale):
        weight = distribute_tensor(torch.arange(6.0) * scale, ms_mesh, [Shard(0)])
        model = nn.ParameterList([weight])
        return model, torch.optim.NAdam(model.parameters(), lr=0.1)

    def step(model, optimizer):
        model[0].square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model[0].full_tensor()

    first, second = build(1), build(0)
    step(*first)
    names = ("model_state_dict", "optim_state_dict")
    save(dict(zip(names, get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip(names, get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*second, **state)
    torch.testing.assert_close(step(*second), step(*first))


@pytest.mark.ranks(2)
def test_objects_travel_between_ranks(default):
    gathered, sent = [None, None], [dist.get_rank()]
    dist.all_gather_object(gathered, sent[0])
    dist.broadcast_object_list(sent, src=1)
    assert (gathered, sent) == ([0, 1], [1])
