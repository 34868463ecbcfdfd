import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import modestack as ms
from modestack.modes import MetaInit, materialize


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.norm = self.again = nn.BatchNorm1d(3)
        self.rnn = nn.GRU(3, 3)
        self.scale = nn.Parameter(torch.rand(3), requires_grad=False)
        self.scale.tag = "no decay"
        self.register_buffer("powers", 2.0 ** torch.arange(3), persistent=False)

    def forward(self, tokens):
        x = self.again(self.norm(self.embed(tokens))) * self.powers * self.scale
        return self.head(self.rnn(x)[0])


def on_meta(build=Model):
    with MetaInit():
        return build()


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def test_it_gives_the_saved_model_with_its_ties_and_no_second_copy(ms_device):
    saved, model = Model().to(ms_device), on_meta()
    state = saved.state_dict()
    assert materialize(model, state) == []
    torch.testing.assert_close(tensors(model), tensors(saved), rtol=0, atol=0)
    assert model.head.weight is model.embed.weight
    assert model.embed.weight.data_ptr() == saved.embed.weight.data_ptr()
    assert (model.scale.tag, model.scale.requires_grad) == ("no decay", False)
    assert model.state_dict().keys() == state.keys()
    for each in (saved, model):
        each(torch.arange(4, device=ms_device)).sum().backward()
    torch.testing.assert_close(model.embed.weight.grad, saved.embed.weight.grad)


def test_the_state_dict_is_left_as_it_was():
    saved, other = Model().requires_grad_(False), Model()
    state = saved.state_dict(keep_vars=True)
    materialize(on_meta(), state)
    assert not any(parameter.requires_grad for parameter in saved.parameters())
    other.load_state_dict(state)
    assert other.head.bias.data_ptr() != saved.head.bias.data_ptr()


@pytest.mark.parametrize("dropped", ["embed.weight", "head.weight"])
def test_one_name_of_a_tie_is_enough(dropped):
    saved, model = Model(), on_meta()
    materialize(model, {k: v for k, v in saved.state_dict().items() if k != dropped})
    assert model.head.weight is model.embed.weight
    assert torch.equal(model.head.weight, saved.head.weight)


def test_keys_that_share_memory_make_no_new_tie():
    model = on_meta(lambda: nn.ParameterList([torch.zeros(2), torch.zeros(2)]))
    shared = torch.ones(2)
    materialize(model, {"0": shared, "1": shared})
    model[0].data.zero_()
    assert model[1].tolist() == [1, 1]


def test_the_model_decides_dtypes_and_strides():
    with torch.inference_mode():
        state = {"weight": torch.rand(2, 3, 2, 2).bfloat16(), "bias": torch.rand(2)}
    model = on_meta(lambda: nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last))
    materialize(model, state)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(model.weight, state["weight"].float())
    assert not model.bias.is_inference()


@pytest.mark.parametrize("said_by", ["argument", "default", "buffers"])
def test_the_whole_model_lands_on_one_device(ms_device, said_by):
    saved = Model()
    with ms.device(ms_device if said_by == "buffers" else "cpu"):
        model = on_meta()
    with ms.device(ms_device if said_by == "default" else "meta"), MetaInit():
        device = ms_device.type if said_by == "argument" else None
        materialize(model, saved.state_dict(), device=device)
    torch.testing.assert_close(tensors(model), tensors(saved.to(ms_device)))


def test_whatever_does_not_fit_is_named():
    state, model = Model().state_dict(), on_meta()
    del state["head.bias"], state["norm.running_var"], state["again.running_var"]
    state.update({"extra": torch.ones(1), "head.weight": torch.ones(5, 3)})
    state["scale"] = torch.ones(3, device="meta")
    with pytest.warns(UserWarning) as caught:
        assert materialize(model, state) == ["scale", "head.bias"]
    assert caught[0].filename == __file__
    assert str(caught[0].message).splitlines() == [
        "These have no values, so initialise them: scale, head.bias.",
        "embed.weight and head.weight are tied, but their values differ. The last was loaded.",
        "These are not in the state dict, and keep their values: norm.running_var.",
        "The model has no place for these keys: extra.",
    ]
    assert model.head.bias.isnan().all()
    assert model.embed.weight.eq(1).all()


def test_without_a_state_dict_it_only_gives_memory():
    model = on_meta()
    assert materialize(model) == [name for name, _ in model.named_parameters()]
    assert all(p.isnan().all() for p in model.parameters())
    assert model.head.weight is model.embed.weight
    assert model.powers.tolist() == [1, 2, 4]


def test_a_computed_buffer_that_was_built_on_meta_is_named():
    with ms.device("meta"):
        model = Model()
    with pytest.warns(UserWarning, match="no values, so initialise them: powers.$"):
        materialize(model, Model().state_dict())


def test_a_failure_leaves_the_model_as_it_was():
    model, state = on_meta(), Model().state_dict()
    before = tensors(model)
    with pytest.raises(RuntimeError, match=r"size mismatch for head\.bias"):
        materialize(model, state | {"head.bias": torch.ones(9)})
    with pytest.raises(UserWarning), warnings.catch_warnings(action="error"):
        materialize(model, state | {"extra": torch.ones(1)})
    with pytest.raises(ValueError, match="real memory"):
        materialize(model, state, device="meta")
    with pytest.raises(TypeError, match="not a str"):
        materialize(model, "model.safetensors")
    assert all(tensor is before[name] for name, tensor in tensors(model).items())
    assert all(parameter.is_meta for parameter in model.parameters())


def test_an_optimizer_that_was_made_on_meta_trains_the_model():
    model = on_meta(lambda: nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    materialize(model, {"weight": torch.ones(1, 1)})
    model(torch.full((1,), 3.0)).backward()
    optimizer.step()
    assert model.weight.item() == -2


def test_a_lazy_module_is_loaded_or_stays_lazy():
    loaded, lazy = on_meta(lambda: nn.LazyLinear(2)), on_meta(lambda: nn.LazyLinear(2))
    saved, x = nn.Linear(3, 2), torch.ones(3)
    materialize(loaded, saved.state_dict())
    assert torch.equal(loaded(x), saved(x))
    assert materialize(lazy) == []
    assert lazy(x).isfinite().all()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(3, 3).tril(), persistent=False)

    def forward(self, weight):
        return weight * self.mask


def square():
    return nn.Linear(3, 3)


PARAMETRIZED = {
    "orthogonal": lambda: parametrizations.orthogonal(square()),
    "cayley": lambda: parametrizations.orthogonal(square(), orthogonal_map="cayley"),
    "tall": lambda: parametrizations.orthogonal(nn.Linear(3, 5)),
    "wide": lambda: parametrizations.orthogonal(nn.Linear(3, 2), use_trivialization=False),
    "spectral_norm": lambda: parametrizations.spectral_norm(square()),
    "weight_norm": lambda: parametrizations.weight_norm(square()),
    "old spectral_norm": lambda: nn.utils.spectral_norm(square()),
    "a real buffer": lambda: parametrize.register_parametrization(square(), "weight", Masked()),
    "both": lambda: parametrizations.spectral_norm(parametrizations.orthogonal(square())),
    "pruned": lambda: prune.l1_unstructured(square(), "weight", 0.5),
    "given mask": lambda: prune.custom_from_mask(square(), "weight", torch.ones(3, 3).tril()),
}


@pytest.mark.parametrize("name", PARAMETRIZED)
def test_a_parametrized_module_is_built_on_meta_and_loaded(name):
    saved, model = PARAMETRIZED[name]().eval(), on_meta(PARAMETRIZED[name]).eval()
    assert all(parameter.is_meta for parameter in model.parameters())
    assert materialize(model, copy.deepcopy(saved.state_dict())) == []
    x = torch.randn(2, 3)
    torch.testing.assert_close(model(x), saved(x))


def test_zeros_never_stand_in_for_a_weight_where_they_would_be_kept():
    class Remembering(Masked):
        def right_inverse(self, weight):
            torch.mul(weight, self.mask, out=self.mask)
            return weight

    with MetaInit():
        with pytest.raises(RuntimeError, match="meta"):
            parametrize.register_parametrization(square(), "weight", Remembering())
        with pytest.raises(RuntimeError, match="meta"):
            square().weight.sum().item()


class Views(nn.Module):
    """Its parameters are different objects with one memory."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode, self.again = (nn.Linear(2, 2, bias=False) for _ in range(3))
        self.decode.weight = nn.Parameter(self.encode.weight.T)
        self.again.weight.data = self.encode.weight.data
        self.register_buffer("row", self.encode.weight.detach()[1], persistent=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("only", ["", "encode", "decode"])
def test_tensors_that_share_memory_go_on_sharing_it(ms_device, only):
    saved, model = Views(), on_meta(Views)
    state = {key: value.clone() for key, value in saved.state_dict().items() if only in key}
    assert materialize(model, state, device=ms_device) == []
    for each in saved, model:
        each.encode.weight.detach().add_(1)
    torch.testing.assert_close(tensors(model), tensors(saved), check_device=False)


def test_parameters_that_were_made_from_one_tensor_share_its_memory():
    values = torch.zeros(2, 3)
    model = on_meta(lambda: nn.ParameterList([nn.Parameter(values), nn.Parameter(values.T)]))
    assert materialize(model, {"0": torch.arange(6.0).view(2, 3)}) == []
    assert model[1].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_values_that_cannot_share_memory_are_named():
    state = Views().state_dict() | {"again.weight": torch.full((2, 2), 9.0)}
    with pytest.warns(UserWarning, match="again.weight share memory, but differ"):
        materialize(on_meta(Views), state)


def test_a_plain_attribute_on_meta_is_named():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2))
        model[0].table = torch.arange(3)
    with pytest.warns(UserWarning, match=r"stay on meta: 0\.table"):
        materialize(model, nn.Sequential(nn.Linear(2, 2)).state_dict())


def test_a_parameters_hooks_still_run():
    model, seen = on_meta(lambda: nn.Linear(2, 1, bias=False)), []
    model.weight.register_hook(lambda gradient: gradient * 3)
    model.weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append(weight.grad.tolist())
    )
    materialize(model, {"weight": torch.ones(1, 2)})
    model(torch.ones(2)).backward()
    assert seen == [[[3, 3]]]


def test_an_optimizer_that_is_left_with_old_parameters_gets_a_warning():
    model = on_meta(lambda: nn.GRU(2, 2))  # It refers to its weights weakly, which forbids a swap.
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.warns(UserWarning, match="an optimizer holds the old: weight_ih_l0"):
        materialize(model, nn.GRU(2, 2).state_dict())
    assert optimizer.param_groups[0]["params"][0].is_meta
