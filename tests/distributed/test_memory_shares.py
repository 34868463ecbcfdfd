"""A rank keeps its share of one process's memory, for single layers and for whole models."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import models
from benchmarks.memory import LiveBytes
from benchmarks.traffic import Traffic
from helpers.ranks import randn
from modestack.distributed import on_mesh, shard

attention = F.scaled_dot_product_attention


class Lambda(nn.Module):
    def __init__(self, func):
        super().__init__()
        self.func = func

    def forward(self, x):
        return self.func(x)


def self_attention(heads, **options):
    return Lambda(lambda x: attention(*(x[:1, :heads] * n for n in (1, 2, 3)), **options))


NORMS = {
    "batch norm": partial(nn.BatchNorm2d, 6),
    "group norm": partial(nn.GroupNorm, 2, 6),
    "instance norm": partial(nn.InstanceNorm2d, 6, affine=True),
}
LAYERS = {
    **NORMS,
    "max pooling": partial(nn.MaxPool2d, 3, 2, 1),
    "average pooling": partial(nn.AvgPool2d, 3, 1, 1),
    "transposed convolution": partial(nn.ConvTranspose2d, 6, 2, 4, 2, 1),
    "bicubic": partial(nn.Upsample, scale_factor=2.5, mode="bicubic"),
    "attention": partial(self_attention, 6, is_causal=True),
    "attention with one head": partial(self_attention, 1, is_causal=True),
    "attention written out": lambda: Lambda(lambda x: (x @ x.mT).softmax(-1) @ x),
}


def after_a_convolution(name, height):
    dtype = torch.bfloat16 if name in NORMS else torch.float32
    model = nn.Sequential(nn.Conv2d(1, 6, 1), nn.Tanh(), LAYERS[name]()).to(dtype)
    x = torch.randn(2, 1, height, 8, dtype=dtype)
    return models.Case(model, lambda put: model(put(x, 2)).exp().mean(), 0.05)


@pytest.mark.ranks(3)
@pytest.mark.slow_on_sim
def test_a_layer_keeps_a_third_on_three_ranks(ms_mesh):
    for name in LAYERS:
        saved, peak, _ = models.shares(ms_mesh, partial(after_a_convolution, name), 149, "all")
        assert saved < 0.4, name
        assert peak < 0.6, name


@pytest.mark.ranks(3)
def test_a_norm_makes_one_all_reduce_each_way(ms_mesh):
    for name, make in NORMS.items():
        with on_mesh(ms_mesh):
            x = shard(randn(2, 6, 7, 2), 2).requires_grad_()
            norm = make().double()
            with Traffic() as traffic:
                norm(x).backward(x.detach())
        assert traffic.messages == {"allreduce": 2}, name


@pytest.mark.ranks(3)
@pytest.mark.parametrize("learning", [False, True])
def test_nothing_waits_for_the_cyclic_collector(ms_mesh, learning):
    layers = [make() for make in LAYERS.values()]
    layers += [nn.Conv2d(6, 6, 3), nn.Upsample(scale_factor=2), nn.AdaptiveMaxPool2d(4)]
    layers += [nn.Linear(8, 8), nn.LayerNorm(8), nn.ReflectionPad2d(1)]
    images = randn(2, 6, 49, 8, dtype=torch.float32)
    gc.disable()
    try:
        with on_mesh(ms_mesh), torch.set_grad_enabled(learning):
            for layer in layers:
                with LiveBytes() as live:
                    out = layer(shard(images, 2).requires_grad_(learning).clone())
                    if learning:
                        out.sum().backward()
                        layer.zero_grad()
                    del out
                # The backend may still hold its last message.
                assert live.now < images.nbytes / 12 < live.peak, layer
    finally:
        gc.enable()


def shares_of(mesh, build):
    pytest.importorskip("diffusers" if build is models.diffusion_unet else "transformers")
    _, *sizes = models.MODELS[build]
    return [share for size in sizes for share in models.shares(mesh, build, size, "all")[:2]]


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("build", models.MODELS, ids=lambda build: build.__name__)
def test_a_model_keeps_about_half_on_two_ranks(ms_mesh, build):
    assert max(shares_of(ms_mesh, build)) <= 0.6


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("build", models.MODELS, ids=lambda build: build.__name__)
def test_a_models_share_goes_on_falling_on_four_ranks(ms_mesh, build):
    assert max(shares_of(ms_mesh, build)) <= 0.38
