import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modestack as ms
from modestack.modes import Replace

X = torch.tensor([-1.0, 2.0])


@pytest.mark.parametrize(
    "relu",
    [F.relu, torch.relu, torch.Tensor.relu, torch.ops.aten.relu, lambda x: torch.relu(input=x)],
)
@pytest.mark.parametrize("named", [F.relu, torch.relu])
def test_every_variant_is_replaced(named, relu):
    with Replace({named: lambda input, inplace=False: -input}):
        assert relu(X).tolist() == [1, -2]


def test_the_replacement_gets_the_signature_of_the_function_that_was_named():
    table, indices = torch.eye(3), torch.tensor([2])

    def doubled(input, weight, *options, **named):
        return 2 * weight[input]

    with Replace({F.embedding: doubled}):
        assert F.embedding(indices, table).tolist() == [[0, 0, 2]]
        assert torch.embedding(table, indices).tolist() == [[0, 0, 2]]


def test_an_inplace_call_still_writes():
    x = X.clone()
    with Replace({torch.relu: torch.neg}):
        assert nn.ReLU(inplace=True)(x) is x
    assert x.tolist() == [1, -2]


def test_replacements_may_call_the_originals_and_swap_places():
    with Replace({torch.sin: torch.cos, torch.cos: lambda x: torch.sin(x)}):
        swapped = X.sin(), X.cos()
    torch.testing.assert_close(swapped, (X.cos(), X.sin()))


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_attention_is_replaced_inside_multihead_attention(installed, training, request):
    if installed:
        ms.install()
        request.addfinalizer(ms.uninstall)
    attention = nn.MultiheadAttention(4, 2, batch_first=True).train(training)
    x = torch.randn(1, 3, 4)
    with torch.no_grad():
        with Replace({F.scaled_dot_product_attention: lambda query, key, value, *a, **k: value}):
            actual, _ = attention(x, x, x, need_weights=False)
        values = F.linear(x, attention.in_proj_weight[8:], attention.in_proj_bias[8:])
        torch.testing.assert_close(actual, attention.out_proj(values))


def test_only_the_named_functions_pass_through_it():
    with Replace({torch.sin: torch.cos}) as mode:
        assert ms.find(Replace) is mode
        assert [layer.mode for layer in ms.explain(torch.sin)] == [mode]
        assert ms.explain(torch.add) == ()


def test_later_changes_to_the_dict_change_nothing():
    replacements = {torch.neg: torch.abs}
    mode = Replace(replacements)
    replacements.clear()
    with mode:
        assert (-X).tolist() == [1, 2]


class NoNegation(Replace):
    def __init__(self):
        super().__init__({torch.neg: torch.abs})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_subclass_and_its_copies_work(duplicate):
    with duplicate(NoNegation()) as mode:
        assert (-X).tolist() == [1, 2]
    assert isinstance(mode, NoNegation)


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ([torch.sin], "takes a dict"),
        ({torch.sin: 3}, "replacement for torch.sin is not a function"),
        ({"sin": torch.cos}, "not a function"),
        ({torch.from_numpy: torch.tensor}, "no mode can see torch.from_numpy"),
        ({F.relu: torch.sin, torch.relu: torch.cos}, "both handle"),
    ],
)
def test_mistakes_are_refused(replacements, message):
    with pytest.raises(TypeError, match=message):
        Replace(replacements)
