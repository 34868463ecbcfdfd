import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import modestack as ms
from modestack.modes import MetaInit, Record


class Tagged(nn.Parameter):
    def __new__(cls, data, *, tag):
        parameter = super().__new__(cls, data)
        parameter.tag = tag
        return parameter


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = [r.item() for r in torch.linspace(0, 1, 3)]
        self.register_buffer("powers", 2 ** torch.arange(3), persistent=False)
        self.norm = nn.BatchNorm1d(3)
        self.zeros = nn.Parameter(torch.zeros(3))
        self.legacy = nn.Parameter(torch.Tensor([1, 2, 3]))
        self.frozen = nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
        self.listed = nn.ParameterList([torch.randn(3), nn.Parameter(torch.randn(3))])
        self.named = nn.ParameterDict({"a": nn.Parameter(torch.randn(3))})
        self.rnn = nn.LSTM(3, 3)
        self.first, self.second, self.third = (nn.Linear(3, 3) for _ in range(3))
        self.second.weight = self.first.weight
        self.second.bias = self.third.bias = nn.Parameter(torch.randn(3))
        self.third.weight.data = torch.eye(3)
        self.third.weight.data.copy_(torch.ones(3, 3))
        self.copied = copy.deepcopy(self.third)

    def forward(self, x):
        x = self.copied(self.third(self.second(self.first(self.norm(x)))))
        return self.rnn(x)[0] * self.powers + self.zeros + self.listed[0] + self.rates[1]


def layout(model):
    return [(n, p.shape, p.dtype, p.requires_grad, type(p)) for n, p in model.named_parameters()]


def test_parameters_land_on_meta_however_they_were_made():
    with MetaInit():
        model = Model()
    assert all(p.is_meta for p in model.parameters())
    assert layout(model) == layout(Model())


def test_buffers_and_computed_values_stay_real():
    with MetaInit():
        model = Model()
    assert model.rates == [0, 0.5, 1]
    assert model.norm.running_var.tolist() == [1, 1, 1]


def test_tied_parameters_stay_tied_across_nested_blocks_too():
    shared = nn.Parameter(torch.ones(3))
    with MetaInit():
        model = Model()
        model.zeros = shared
        with MetaInit():
            model.legacy = shared
    assert model.first.weight is model.second.weight
    assert model.second.bias is model.third.bias
    assert model.zeros is model.legacy


def test_loading_gives_the_model_that_was_saved():
    saved, x = Model(), torch.randn(4, 3)
    with MetaInit():
        model = Model()
    model.load_state_dict(saved.state_dict(), assign=True)
    assert model.powers.tolist() == [1, 2, 4]
    assert torch.equal(model(x), saved(x))


def test_weights_that_are_loaded_inside_the_block_stay_real_and_can_be_tied():
    saved, x = Model(), torch.randn(4, 3)
    with MetaInit():
        model = Model()
        model.load_state_dict(saved.state_dict(), assign=True)
        model.second.weight = model.first.weight
        later = nn.Linear(2, 2)
    assert torch.equal(model(x), saved(x))
    assert model.second.weight is model.first.weight
    assert later.weight.is_meta


def test_a_parameter_from_outside_keeps_its_values():
    trained = nn.Linear(2, 2)
    with MetaInit():
        head = nn.Linear(2, 2)
        head.weight = trained.weight
    assert head.weight.is_meta
    assert not trained.weight.is_meta


def test_a_parameter_keeps_its_class_attributes_and_strides():
    module = nn.Module()
    with MetaInit():
        module.weight = Tagged(torch.ones(2, 3).t(), tag="no decay")
    assert module.weight.is_meta
    assert (type(module.weight), module.weight.tag) == (Tagged, "no decay")
    assert module.weight.stride() == (1, 3)


def test_a_lazy_module_materialises_on_meta():
    with MetaInit():
        lazy = nn.LazyLinear(2)
    lazy(torch.ones(1, 5, device="meta"))
    assert lazy.weight.is_meta
    assert lazy.weight.shape == (2, 5)


def test_the_real_memory_is_freed_at_once():
    module = nn.Module()
    with MetaInit():
        real = module.weight = nn.Parameter(torch.ones(3))
        alive = weakref.ref(real)
        del real
        gc.collect()
        assert alive() is None


def test_it_applies_only_where_it_is_on():
    made = []

    def build():
        made.append(nn.Linear(2, 2).weight.is_meta)

    with MetaInit():
        snapshot = ms.snapshot()
        thread = threading.Thread(target=build)
        thread.start()
        thread.join()
        with ms.suspend(MetaInit):
            build()
    build()
    with pytest.raises(ZeroDivisionError), MetaInit():
        raise ZeroDivisionError
    build()
    snapshot.wrap(build)()
    assert made == [False, False, False, False, True]


def test_other_layers_do_not_see_the_move():
    with Record() as record, MetaInit():
        nn.Linear(2, 2)
    assert "Tensor.to" not in record.rows


@pytest.mark.parametrize(
    "make",
    [
        f"pickle.loads({pickle.dumps(MetaInit())!r})",
        "type('Mine', (modestack.modes.MetaInit,), {'__init__': lambda self: None})()",
    ],
    ids=["unpickled", "subclass"],
)
def test_the_first_one_in_a_process_works_without_its_init(make):
    code = f"import pickle, torch, modestack\nwith {make}: print(torch.nn.Linear(2, 2).bias.device)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert run.stdout == "meta\n", run.stderr
