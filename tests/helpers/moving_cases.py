"""What models do to a (2, 4, height, 6) tensor whose height, an even number, is sharded."""

import torch
import torch.nn.functional as F

from helpers.ranks import randn


def tokens(x):
    """(batch, sequence, 4), sharded along the sequence."""
    return x.flatten(2).mT


def order(size):
    """Every index of a dim, shuffled."""
    return randn(size, seed=3).argsort()


def picks(x, dim, *shape):
    """Indices into a dim of `x`, some of which are repeated."""
    return (randn(*shape, seed=4).abs() * 100).long() % x.shape[dim]


def labels_like(x, classes):
    return (x.detach().abs() * 100).long() % classes


def windows(x):
    batch, channels, height, width = x.shape
    x = x.permute(0, 2, 3, 1).roll((-1, -1), (1, 2))
    x = x.reshape(batch, height // 2, 2, width // 2, 2, channels).transpose(2, 3)
    x = x.reshape(-1, 4, channels).softmax(1)
    x = x.view(batch, height // 2, width // 2, 2, 2, channels).transpose(2, 3)
    return x.reshape(batch, height, width, channels).roll((1, 1), (1, 2))


def padded_batch(x):
    batch = x.new_zeros(2, 4, x.shape[2] + 6, 8)
    for i, image in enumerate(x):
        batch[i, :, : image.shape[1], :6].copy_(image)
    return batch


def heads_of_a_detector(x):
    levels = [x, x[:, :, ::2, ::2], x[:, :, ::4, ::4]]
    rows = [y.view(2, -1, 2, *y.shape[2:]).permute(0, 3, 4, 1, 2).reshape(2, -1, 2) for y in levels]
    return torch.cat(rows, 1)


def next_token_loss(x):
    logits = tokens(x)
    labels = labels_like(logits[..., 0], 4)
    return F.cross_entropy(logits[:, :-1].reshape(-1, 4), labels[:, 1:].reshape(-1))


def next_token_loss_by_padding(x):
    logits = tokens(x)
    labels = F.pad(labels_like(logits[..., 0], 4), (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.reshape(-1, 4), labels.view(-1))


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def focal_and_box_losses(x):
    """As RetinaNet matches its anchors, which are regular tensors, to the objects of each image."""
    total = 0
    for rows in heads_of_a_detector(x):
        matches = picks(x, 1, len(rows)) - 2
        is_object, is_counted = matches >= 0, matches != -2
        targets = torch.zeros_like(rows)
        targets[is_object, matches[is_object]] = 1.0
        total += F.binary_cross_entropy_with_logits(rows[is_counted], targets[is_counted])
        total += rows[torch.where(is_object)[0], :].abs().sum()
    return total


def routed_to_experts(x):
    rows = tokens(x).reshape(-1, 4)
    weights, chosen = rows.softmax(1).topk(2)
    out = torch.zeros_like(rows)
    for expert in range(2):
        at, rank = torch.where(chosen == expert)
        out.index_add_(0, at, rows[at].sin() * weights[at, rank, None])
    return out


# These wait for the device in one process too: for a count, or to copy indices to it.
WAITING = {
    "detector's losses": focal_and_box_losses,
    "experts": routed_to_experts,
    "mask": lambda x: x[x > -1],
    "mask of rows": lambda x: tokens(x)[tokens(x)[..., 0] > -1],
    "mask regular": lambda x: tokens(x)[0][randn(x.shape[2] * 6) > -1],
    "masked_select": lambda x: x.masked_select(x > -1),
    "masked write": lambda x: assigned(x, x > 0, x[x > 0] * 2),
    "repeat_interleave by counts": lambda x: x.repeat_interleave(picks(x, 1, x.shape[2]), 2),
    "index across": lambda x: x[:, [2, 1, 0, 0]],
    "index across twice": lambda x: x[[0, 1, 1], :, :, [2, 1, 0]],
    "index the last of each": lambda x: tokens(x)[torch.arange(2), torch.tensor([3, -1])],
    "index_put along": lambda x: assigned(x, (..., [0, -1], slice(None)), 3.0),
    "index_put across": lambda x: assigned(x, (slice(None), [0, 2]), x[:, 2:].sin()),
    "cumprod": lambda x: x.cumprod(2),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x.cos()),
}

CASES = {
    "class token": lambda x: torch.cat([x.new_ones(2, 1, 4), tokens(x)], 1),
    "first token": lambda x: tokens(x).sin()[:, 0],
    "last token": lambda x: tokens(x).sin()[:, -1:],
    "windows": windows,
    "padded batch": padded_batch,
    "new_full": lambda x: x.new_full((2, 4, x.shape[2] + 2, 6), 2.0).add_(F.pad(x, (0, 0, 1, 1))),
    "new_zeros copy": lambda x: x.new_zeros(x.shape).copy_(x),
    "detector": heads_of_a_detector,
    "next token": next_token_loss,
    "next token by padding": next_token_loss_by_padding,
    "log_softmax and gather": lambda x: x.log_softmax(1).gather(1, labels_like(x[:, :1], 4)),
    "gather by a regular index": lambda x: x.gather(1, picks(x, 1, *x.shape)),
    "gather from a regular": lambda x: x * randn(*x.shape).gather(1, labels_like(x, 4)),
    "gather along": lambda x: x.gather(2, picks(x, 2, *x.shape)),
    "gather a few along": lambda x: x.gather(2, picks(x, 2, 2, 4, 1, 6)),
    "scatter": lambda x: x.scatter(1, labels_like(x[:, :1], 4), 1.0),
    "scatter_ one hot": lambda x: (
        x * torch.zeros_like(x).scatter_(1, labels_like(x[:, :1], 4), 1.0)
    ),
    "scatter_add along": lambda x: x.scatter_add(2, picks(x, 2, *x.shape), x.sin()),
    "one_hot": lambda x: x[..., None] * F.one_hot(labels_like(x, 3), 3),
    "embedding": lambda x: (
        F.embedding(labels_like(x, 5), randn(5, 2).requires_grad_()) * x[..., None]
    ),
    "table lookup": lambda x: randn(5).requires_grad_()[labels_like(x, 5)] * x,
    "index_select along": lambda x: x.index_select(2, order(x.shape[2])),
    "index_select across": lambda x: x.index_select(1, order(4)),
    "index along": lambda x: x[:, :, order(x.shape[2])],
    "index_add along": lambda x: x.index_add(2, order(x.shape[2]), x.sin()),
    "index_add across": lambda x: x.index_add(1, order(4), x.sin()),
    "index_copy along": lambda x: x.index_copy(2, order(x.shape[2]), x.sin()),
    "index_fill along": lambda x: x.index_fill(2, order(3), 2.0),
    "masked number": lambda x: assigned(x, x > 0, x.detach().amax()),
    "setitem": lambda x: assigned(x, (..., slice(1, None), slice(None)), x[:, :, :-1]),
    "setitem row": lambda x: assigned(x, (..., 0, slice(None)), 1.0),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "einsum channels": lambda x: torch.einsum("bchw,dc->bdhw", x, randn(3, 4).requires_grad_()),
    "einsum batched": lambda x: torch.einsum("bqc,bchw->bqhw", x.mean(2).mT, x),
    "einsum rows": lambda x: torch.einsum("bchw,bchv->bhwv", x, x.sin()),
    "einsum gram": lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
    "matmul left": lambda x: randn(5, 4).requires_grad_() @ x.flatten(2),
    "matmul batched": lambda x: x @ x.mean(2, True).mT.expand(2, 4, 6, 5),
    "addmm": lambda x: torch.addmm(
        randn(5).requires_grad_(), tokens(x).reshape(-1, 4), randn(4, 5).requires_grad_()
    ),
    "tensordot": lambda x: torch.tensordot(x, randn(4, 5), ([1], [0])),
    "flat": lambda x: x.view(-1).sin().view(x.shape),
    "flat roll": lambda x: x.roll(5),
    "chunk": lambda x: torch.cat(x.chunk(3, 2)[::-1], 2),
    "tensor_split": lambda x: torch.cat(x.tensor_split(3, 2)[::-1], 2),
    "unbind": lambda x: torch.stack(x.unbind(2)[::-1], 2),
    "split_copy": lambda x: torch.cat(torch.split_copy(x, 3, 2)[::-1], 2),
    "narrow_copy": lambda x: x.narrow_copy(2, 1, 8),
    "diff": lambda x: x.diff(2, 2, prepend=x[:, :, :1]),
    "gradient": lambda x: torch.gradient(x, dim=2)[0],
    "trapezoid": lambda x: torch.cumulative_trapezoid(x, dim=2),
    "cumsum": lambda x: x.cumsum(2),
    "cumsum_": lambda x: x.cumsum_(2),
    "logcumsumexp": lambda x: x.logcumsumexp(2),
    "sort across": lambda x: x.sort(1)[0],
    "topk across": lambda x: x.topk(2, 1)[0],
    "topk": lambda x: tokens(x).topk(3, 1)[0],
    "max": lambda x: x.max(2)[0],
    "max across": lambda x: x.max(1)[0],
    "argmax": lambda x: x * x.argmax(2, True),
    "amax": lambda x: x.amax(2),
    "norm": lambda x: x.norm(dim=2),
    "var": lambda x: x.var((2, 3)),
    "logsumexp": lambda x: x.logsumexp(2),
    "softmax": lambda x: x.softmax(2),
    "fftshift": lambda x: torch.fft.fftshift(x),
    "rot90": lambda x: x.rot90(1, (2, 3)),
    "tril": lambda x: x.tril(-1),
    "triu": lambda x: x.mT.triu(2),
    "diagonal": lambda x: x.diagonal(-2, 2, 3),
    "diagonal across": lambda x: x.diagonal(0, 1, 3),
    "tile": lambda x: x.tile(2, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 1),
    "expand": lambda x: x[:, :, None].expand(2, 4, 3, -1, 6).reshape(2, 12, -1, 6),
    "squeeze": lambda x: x[:1, :1].squeeze(),
    "unfold": lambda x: x.unfold(2, 3, 2),
    "one window": lambda x: x.unfold(2, x.shape[2] - 1, 2),
    "im2col": lambda x: F.unfold(x, 3, padding=1),
    "col2im": lambda x: F.fold(F.unfold(x, 2, stride=2), x.shape[2:], 2, stride=2),
    "glu": lambda x: F.glu(x, 1),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(2, 4, -1, 3, 2)) * 1j),
    "rotary": lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    "patch merging": lambda x: torch.cat([x[:, :, i::2, j::2] for i in (0, 1) for j in (0, 1)], 1),
    "reflect": lambda x: F.pad(x, (1, 1, 2, 2), "reflect"),
    "circular": lambda x: F.pad(x, (1, 1, 2, -1), "circular"),
    "classes sharded": lambda x: F.cross_entropy(x.flatten(0, 1), picks(x, 2, 8, 6)),
    "kl_div": lambda x: F.kl_div(x.log_softmax(1), x.sin().softmax(1), reduction="batchmean"),
    "huber": lambda x: F.huber_loss(x, randn(*x.shape, seed=2)),
    "bce": lambda x: F.binary_cross_entropy(x.sigmoid(), randn(*x.shape).sigmoid()),
    "cosine": lambda x: F.cosine_similarity(x, x.sin()),
    "broadcast token": lambda x: x[:, :, :1] * x,
}

if torch.__version__ < "2.12":  # It has no derivative there.
    del CASES["narrow_copy"]
