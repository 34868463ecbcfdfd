"""Seeded random convolutions, poolings, paddings and resamplings equal one process."""

import random
from functools import partial

import pytest
import torch.nn.functional as F

from helpers.ranks import DEVICE, grid, on_2_3_and_4_ranks
from helpers.spatial_checks import check_or_refuse, described, randn, treat_shards_as_large


def ints(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def convolution(rng, shape, count, transposed=False, centred=0.3):
    channels = shape[-count - 1]
    groups = rng.choice([1, channels])
    kernel, dilation = ints(rng, count, 1, 5), rng.choices([1, 1, 2, 3], k=count)
    options = {
        "stride": rng.choices([1, 1, 2, 3], k=count),
        "padding": ints(rng, count, 0, 4),
        "dilation": dilation,
        "groups": groups,
    }
    outputs = groups * rng.randint(1, 2)
    weight = (outputs, channels // groups, *kernel)
    if transposed:
        options["output_padding"] = [
            rng.randrange(max(pair)) for pair in zip(options["stride"], dilation, strict=True)
        ]
        weight = (channels, outputs // groups, *kernel)
    elif rng.random() < centred:
        options["padding"] = [d * (k - 1) // 2 for k, d in zip(kernel, dilation, strict=True)]
    elif rng.random() < 0.3:
        options.update(padding="same", stride=1)
    fn = partial(getattr(F, f"conv{'_transpose' * transposed}{count}d"), **options)
    params = [randn(*weight), randn(outputs)][: rng.randint(1, 2)]
    # A halo is one range, so it includes what a dilation or a long stride steps over.
    return fn, params, {"slack": 2 * max(kernel) * (max(dilation) - 1) + 2 * (min(kernel) < 3)}


def convolution_in_place(rng, shape, count):
    return convolution(rng, shape, count, centred=1)


def transposed_convolution(rng, shape, count):
    return convolution(rng, shape, count, transposed=True)


def pooling(rng, shape, count):
    kernel = ints(rng, count, 1, 5)
    options = {
        "kernel_size": kernel,
        "stride": ints(rng, count, 1, 4),
        "padding": [rng.randint(0, k // 2) for k in kernel],
        "ceil_mode": rng.random() < 0.5,
    }
    if rng.random() < 0.5:
        # With more padding than this, a dilated window can miss the input altogether.
        dilation = [rng.randint(1, 2 if size > 2 else 1) for size in shape[-count:]]
        options.update(dilation=dilation, return_indices=rng.random() < 0.5)
        return (
            partial(getattr(F, f"max_pool{count}d"), **options),
            [],
            {"slack": 2 * (max(dilation) - 1)},
        )
    options["count_include_pad"] = rng.random() < 0.5
    if count > 1:
        options["divisor_override"] = rng.choice([None, None, 3])
    return partial(getattr(F, f"avg_pool{count}d"), **options), [], {"slack": 0}


def padding(rng, shape, count):
    mode = rng.choice(["constant", "reflect", "replicate", "circular"])
    crops = [0 if mode == "circular" else min(2, (size - 1) // 2) for size in shape[-count:]]
    pad = [width for crop in reversed(crops) for width in ints(rng, 2, -crop, 4)]
    value = rng.choice([None, 1.5]) if mode == "constant" else None
    slack = max(pad) if mode == "circular" else 0
    return partial(F.pad, pad=pad, mode=mode, value=value), [], {"slack": slack}


def interpolation(rng, shape, count):
    linear = ["linear", "bilinear", "trilinear"][count - 1]
    mode = rng.choice(
        ["nearest", "nearest-exact", "area", linear, "bicubic" if count == 2 else linear]
    )
    options = {"mode": mode}
    if mode in (linear, "bicubic"):
        options["align_corners"] = rng.random() < 0.5
        # torch's own antialiasing is wrong when the result is one pixel wide.
        options["antialias"] = count == 2 and shape[-1] > 3 and rng.random() < 0.3
    if rng.random() < 0.4:
        options["size"] = ints(rng, count, 2, 24 // count)
    else:
        scales = [0.5, 0.75, 1.0, 1.5, 2.0, 2.0, 3.0]
        options["scale_factor"] = [max(rng.choice(scales), 1 / size) for size in shape[2:]]
        options["recompute_scale_factor"] = rng.random() < 0.3
    return partial(F.interpolate, **options), [], {"slack": 0}


def adaptive_pooling(rng, shape, count):
    size = ints(rng, count, 2, 7)
    if rng.random() < 0.5:
        return partial(getattr(F, f"adaptive_avg_pool{count}d"), output_size=size), [], {"slack": 0}
    pool = getattr(F, f"adaptive_max_pool{count}d")
    return partial(pool, output_size=size, return_indices=True), [], {"slack": 0}


CONVOLUTIONS = [convolution, convolution_in_place, transposed_convolution]
KINDS = [*CONVOLUTIONS, pooling, padding, interpolation, adaptive_pooling]


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    if request.param is convolution_in_place:
        treat_shards_as_large(monkeypatch)
    return request.param


def sweep(mesh, kind, seeds):
    accepted = 0
    for seed in seeds:
        rng = random.Random(f"{kind.__name__} {mesh.shape} {seed}")
        count = rng.choice([1, 2, 2, 3])
        batched = kind is interpolation or rng.random() < 0.8
        shape = ints(rng, 1 + batched, 1, 3) + ints(rng, count, 1, [24, 14, 8][count - 1])
        x = randn(*shape)
        if kind in (pooling, adaptive_pooling):
            x = x.round()  # ties
        if batched and count > 1 and rng.random() < 0.3:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        leading = range(batched if kind in CONVOLUTIONS else 1 + batched)
        choices = [*leading, *3 * [*range(-count, 0)], *[None] * (mesh.ndim - 1)]
        dims = tuple(rng.choices(choices, k=mesh.ndim))
        fn, params, options = kind(rng, shape, count)
        with described((seed, fn, x.shape, x.stride(), dims, [p.shape for p in params])):
            accepted += check_or_refuse(
                mesh, dims, fn, x, *params, **options if mesh.ndim == 1 else {}
            )
    assert accepted > len(seeds) / 3


@on_2_3_and_4_ranks
def test_random_geometries_equal_one_process(ms_mesh, ranks, kind):
    sweep(ms_mesh, kind, range(10))


@pytest.mark.ranks(4)
def test_random_geometries_on_a_grid_equal_one_process(kind):
    sweep(grid(), kind, range(6))


@pytest.mark.slow
@pytest.mark.parametrize(
    "ranks", [pytest.param(n, marks=pytest.mark.ranks(n, timeout=500)) for n in (2, 3, 4)]
)
def test_many_more_geometries_equal_one_process(ms_mesh, ranks, kind):
    # sim is slow, and the pieces that a geometry needs are the same on every device.
    seeds = range(6, 40 if DEVICE == "sim" else 200)
    sweep(ms_mesh, kind, seeds)
    if ranks == 4:
        sweep(grid(), kind, seeds)
