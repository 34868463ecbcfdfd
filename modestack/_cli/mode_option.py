"""The value of `--mode`: the name of a class, and arguments that are parsed but never evaluated."""

import ast
import importlib
import pkgutil
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from modestack._cli.run_program import is_installed


def make_mode(text: str) -> TorchFunctionMode:
    """The mode for `pkg.module:Class` or `pkg.module:Class(1, name=torch.float16)`."""
    name, bracket, rest = text.partition("(")
    # The arguments come first, so that nothing is imported for a bad one.
    args, kwargs = _arguments(bracket + rest) if bracket else ([], {})
    maker = _find(name.strip())
    # A function may make a mode too, but one such as `eval` must not be given text to run.
    if (args or kwargs) and not (isinstance(maker, type) and issubclass(maker, TorchFunctionMode)):
        raise TypeError("that is not a class of modes, and only those take arguments")
    mode = maker(*args, **kwargs)
    if not isinstance(mode, TorchFunctionMode):
        raise TypeError(f"a {type(mode).__name__} is not a mode")
    return mode


def _find(name: str) -> Any:
    """`pkgutil.resolve_name`, which in `pkg.module.Class` would hide why an import failed."""
    module = name.rpartition(".")[0]
    if ":" not in name and module and is_installed(module):
        importlib.import_module(module)
    return pkgutil.resolve_name(name)


def _arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call = ast.parse(f"mode{text}", mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"cannot parse the arguments: {error.msg}") from None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise ValueError("nothing may follow the arguments")
    kwargs: dict[str, Any] = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in kwargs:
            raise ValueError(f"`{ast.unparse(keyword)}` is not an argument with a name of its own")
        kwargs[keyword.arg] = _value(keyword.value)
    return list(map(_value, call.args)), kwargs


def _value(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_Dtypes().visit(node))
    except (ValueError, TypeError):
        raise ValueError(
            f"`{ast.unparse(node)}` is neither a literal nor a dtype such as torch.float16"
        ) from None


class _Dtypes(ast.NodeTransformer):
    """Turns `torch.float16` into a constant."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        is_torchs = isinstance(node.value, ast.Name) and node.value.id == "torch"
        value: Any = vars(torch).get(node.attr) if is_torchs else None  # `getattr` may import.
        is_dtype = isinstance(value, torch.dtype)
        return ast.Constant(value) if is_dtype else node
