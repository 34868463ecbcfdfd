"""The arguments in `--mode 'pkg.module:Class(...)'`."""

import pytest
import torch

import modestack as ms
from modestack._cli.mode_option import make_mode


class Keeps(ms.Mode):
    def __init__(self, *args, **kwargs):
        self.given = args, kwargs


@pytest.mark.parametrize(
    "arguments",
    [
        "()",
        "(1, -2.5e-3, None, inf=True,)",
        "('a:b[0]', name='(torch.half)')",
        "(torch.bfloat16, by={'x': [torch.half, (torch.int8,)], torch.float: {1}})",
    ],
)
def test_arguments_have_the_values_that_python_gives_them(arguments):
    expected = eval(f"Keeps{arguments}", {"Keeps": Keeps, "torch": torch})
    assert make_mode(f"{__name__}:Keeps{arguments}").given == expected.given


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("(print('ran'))", "neither a literal nor a dtype"),
        ("([torch.ones])", "`.torch.ones.` is neither"),
        ("(torch.float32.itemsize)", "neither"),
        ("(torch.float33)", "neither"),
        ("(float16)", "such as torch.float16"),
        ("(f'{1}')", "neither"),
        ("(*[1])", "neither"),
        ("(**{})", "a name of its own"),
        ("(a=1, a=2)", "a name of its own"),
        ("(1", "cannot parse"),
        ("(); print('ran')", "cannot parse"),
        ("()()", "nothing may follow"),
        ("() or print('ran')", "nothing may follow"),
    ],
)
def test_anything_else_is_refused_and_not_run(arguments, says, capsys):
    with pytest.raises(ValueError, match=says):
        make_mode(f"{__name__}:Keeps{arguments}")
    assert capsys.readouterr().out == ""


def test_only_a_class_of_modes_is_given_arguments(capsys):
    with pytest.raises(TypeError, match="not a class of modes"):
        make_mode("builtins:print('ran')")
    assert capsys.readouterr().out == ""
