"""Builds the optional extension. All other settings are in pyproject.toml."""

from setuptools import Extension, setup

gates = Extension(
    "modestack._torch._gates",
    ["modestack/_torch/_gates.cpp"],
    extra_compile_args=["-std=c++17", "-O2", "-g0"],
    optional=True,  # With no compiler, the install goes on without it.
)

setup(ext_modules=[gates])
