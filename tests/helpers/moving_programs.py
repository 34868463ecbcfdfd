"""Seeded random programs of operators that move elements, and of writes to their results."""

import math
import random

import torch
import torch.nn.functional as F

from helpers.ranks import randn
from modestack.distributed import shard

_LARGEST = 600  # elements


class Choices(random.Random):
    """A program's choices, which are the same whether or not it is given a mesh."""

    def __init__(self, seed, mesh=None):
        super().__init__(seed)
        self.mesh = mesh

    def put(self, tensor, dims):
        return tensor.clone() if self.mesh is None else shard(tensor, tuple(dims[: self.mesh.ndim]))


def _dim(rng, x):
    return rng.randrange(-x.ndim, x.ndim)


def _slice(rng, size):
    start = rng.randrange(size)
    stop = rng.choice([None, rng.randint(start + 1, size + 1)])
    return slice(rng.choice([start, start - size]), stop, rng.choice([1, 1, 2, 3]))


def _index(rng, x):
    index = [rng.choice([slice(None), _slice(rng, size)]) for size in x.shape]
    if x.ndim > 2 and rng.random() < 0.4:
        dim = _dim(rng, x)
        index[dim] = rng.randrange(-x.shape[dim], x.shape[dim])
    return tuple(index)


def _factors(rng, size):
    first = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    return [first, size // first]


def indexed(rng, x):
    return x[_index(rng, x)]


def split(rng, x):
    dim = _dim(rng, x)
    first = rng.randint(0, x.shape[dim])
    pieces = rng.choice(
        [
            lambda: x.split(rng.randint(1, 4), dim),
            lambda: x.chunk(rng.randint(1, 3), dim),
            lambda: x.split([first, x.shape[dim] - first], dim),
            lambda: x.unbind(dim) if x.ndim > 2 else [x],
        ]
    )()
    return rng.choice([piece for piece in pieces if piece.numel()])


def reshaped(rng, x):
    start, stop = sorted(rng.sample(range(x.ndim + 1), 2))
    sizes = [math.prod(x.shape[start:stop])]
    for _ in range(rng.randint(0, 2 if x.ndim < 5 else 0)):
        sizes[-1:] = _factors(rng, sizes[-1])
    return x.reshape(*x.shape[:start], *sizes, *x.shape[stop:])


def permuted(rng, x):
    return x.permute(rng.sample(range(x.ndim), x.ndim))


def made_contiguous(rng, x):
    return x.contiguous()


def tiled(rng, x):
    """Its windows do not overlap, so that writing to them means something."""
    dim = _dim(rng, x)
    size = rng.randint(1, x.shape[dim])
    return x.unfold(dim, size, size + rng.randint(0, 1))


def unfolded(rng, x):
    """torch's `slice_scatter` is wrong for windows that overlap, so even backward copies them."""
    dim = _dim(rng, x)
    return x.unfold(dim, rng.randint(1, x.shape[dim]), rng.randint(1, 2)) * 2


def joined(rng, x):
    dim = _dim(rng, x)
    shape = list(x.shape)
    shape[dim] = rng.randint(0, 3)
    parts = [x, randn(*shape), x.narrow(dim, 0, rng.randint(1, x.shape[dim])).sin()]
    return torch.cat(rng.sample(parts, 3), dim)


def stacked(rng, x):
    return torch.stack([randn(*x.shape), x, x.cos()], rng.randint(-x.ndim - 1, x.ndim))


def rolled(rng, x):
    if rng.random() < 0.2:
        return x.roll(rng.randint(-9, 9))
    return x.roll([rng.randint(-9, 9), rng.randint(-2, 2)], [_dim(rng, x), _dim(rng, x)])


def flipped(rng, x):
    return x.flip(rng.sample(range(-x.ndim, 0), rng.randint(1, x.ndim)))


def repeated(rng, x):
    if rng.random() < 0.3:
        return x.repeat_interleave(2, _dim(rng, x))
    return x.repeat([rng.choice([1, 1, 2, 3]) for _ in range(x.ndim + rng.randint(0, 1))])


def summed_up(rng, x):
    dim = _dim(rng, x)
    return x.cumsum(dim) if x.shape[dim] < 2 or rng.random() < 0.6 else x.diff(dim=dim)


def padded(rng, x):
    widths = [w for size in x.shape[::-1] for w in (rng.randint(1 - min(size, 3), 2), 1)]
    return F.pad(x, widths[: 2 * rng.randint(1, x.ndim)], value=0.5)


def scattered(rng, x):
    dim = _dim(rng, x)
    if x.ndim > 2 and rng.random() < 0.4:
        return x.select_scatter(x.select(dim, 0).sin(), dim, -1)
    at = _slice(rng, x.shape[dim])
    part = x.movedim(dim, 0)[at].movedim(0, dim).cos()
    return x.slice_scatter(part, dim, at.start, at.stop, at.step)


def diagonal(rng, x):
    if x.ndim < 3:
        return x
    dims = rng.sample(range(x.ndim), 2)
    return x.diagonal(rng.randint(1 - x.shape[dims[0]], x.shape[dims[1]] - 1), *dims)


def _integers(rng, size, *shape, negative=False):
    numbers = (randn(*shape, seed=rng.randrange(99)).abs() * 1000).long()
    return _either_way(rng, numbers % (2 * size) - size if negative else numbers % size)


def _either_way(rng, tensor):
    """In a sharded run, `tensor` may be sharded too."""
    dims = [rng.choice([None, *range(tensor.ndim)]) for _ in range(2)]
    return rng.put(tensor, dims) if rng.random() < 0.5 else tensor


def _arrays(rng, x):
    dims, count = rng.sample(range(x.ndim), rng.randint(1, min(x.ndim, 2))), rng.randint(1, 7)
    shapes = [(count,), (count,), (2, count), (2, 1), (1,)]
    return tuple(
        _integers(rng, size, *rng.choice(shapes), negative=True) if dim in dims else slice(None)
        for dim, size in enumerate(x.shape)
    )


def looked_up(rng, x):
    dim, count, choice = _dim(rng, x), rng.randint(1, 8), rng.random()
    if choice < 0.4:
        return x[_arrays(rng, x)]
    if choice < 0.7:
        return x.index_select(dim, _integers(rng, x.shape[dim], count))
    return x.gather(dim, _integers(rng, x.shape[dim], *_resized(x, dim, count)))


def _resized(x, dim, size):
    return [size if d == dim % x.ndim else n for d, n in enumerate(x.shape)]


def written_at(rng, x):
    dim, count, choice = _dim(rng, x), rng.randint(1, 8), rng.randrange(6)
    size, first = x.shape[dim], x.narrow(dim, 0, 1)
    values = _either_way(rng, randn(*_resized(x, dim, count))) * first
    if choice == 0:
        return x.index_add(dim, _integers(rng, size, count), values, alpha=2)
    if choice == 1:
        return x.scatter_add(dim, _integers(rng, size, *values.shape), values)
    if choice == 2:
        return x.index_fill(dim, _integers(rng, size, count, negative=True), 0.5)
    if choice == 3:
        return x.index_copy(dim, _either_way(rng, randn(size).argsort()), x.sin())
    if choice == 4:
        return x.scatter(dim, _either_way(rng, randn(*x.shape).argsort(dim)), x.sin())
    x, arrays = x.clone(), _arrays(rng, x)
    x[arrays] = 0.25
    return x


def masked(rng, x):
    start, stop = sorted(rng.sample(range(x.ndim + 1), 2))
    mask = _either_way(rng, randn(*x.shape[start:stop], seed=rng.randrange(99)) > -0.5)
    index, choice = (*[slice(None)] * start, mask), rng.randrange(5)
    if choice == 0:
        return x[index]
    if choice == 1:
        return x.masked_select(x > 0.1)
    if choice == 2:
        return x.masked_scatter(x > 0.1, x.cos())
    y = x.clone()
    y[index] = x[index].sin() if choice == 3 else 2.0
    return y


def scanned(rng, x):
    dim = _dim(rng, x)
    return rng.choice(
        [
            lambda: (x.sin() + 1.5).cumprod(dim),
            lambda: x.logcumsumexp(dim),
            lambda: x.logsumexp(dim, True),
            lambda: (x + randn(*x.shape)).max(dim)[0],
            lambda: x * x.round().argmin(dim, True),
            lambda: x.tril(rng.randint(-2, 2)) if x.ndim > 1 else x,
        ]
    )()


def patches(rng, x):
    if x.ndim != 3:
        return x
    kernel, dilation, stride = ([rng.randint(1, most) for _ in range(2)] for most in (3, 2, 2))
    options = kernel, dilation, (2, 2), stride
    columns = F.unfold(x, *options)
    return F.fold(columns.sin(), x.shape[1:], *options)


VIEWS = [diagonal, indexed, indexed, split, reshaped, reshaped, permuted, made_contiguous, tiled]
COPIES = [unfolded, joined, stacked, rolled, flipped, repeated, summed_up, padded, scattered]
LOOKUPS = [looked_up, looked_up, written_at, written_at, masked, scanned, patches, permuted]


def chain(rng, x, steps=4, operators=VIEWS + COPIES):
    """Applies operators one after another, and returns every result."""
    results = [x]
    while len(results) <= steps:
        y = rng.choice(operators)(rng, results[-1])
        if 1 < y.numel() <= _LARGEST and y.ndim <= 6:
            results.append(y)
        elif rng.random() < 0.3:
            results.append(x.sin())
    return results[1:]


def lookups(rng, x):
    return chain(rng, x, 3, LOOKUPS)


def writes(rng, x, steps=14):
    """Takes views, writes to them and drops some, `x` too. Returns those that are left."""
    tensors = [x.clone()]
    for step in range(steps):
        tensor, choice = rng.choice(tensors), rng.random()
        if choice < 0.5:
            # Autograd refuses a write to one of several views that a call returned.
            view = rng.choice([v for v in VIEWS if v is not split or not x.requires_grad])
            if (new := view(rng, tensor)).ndim <= 5:
                tensors.append(new)
        elif choice < 0.65:
            tensor.mul_(1.5).add_(step)
        elif choice < 0.7:
            tensor[_arrays(rng, tensor)] = step
        elif choice < 0.8:
            index = _index(rng, tensor)
            tensor[index] = tensor[index].flip(-1) + randn(*tensor[index].shape)
        elif len(tensors) > 2:
            del tensors[rng.randrange(len(tensors) - 1)]
    return tensors
