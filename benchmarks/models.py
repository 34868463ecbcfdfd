"""A rank's share of one process's memory, for unmodified models. The tests use it too.

`python -m benchmarks.models --ranks 2 --only llama vit` prints a part of the table.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import modestack as ms
from benchmarks.memory import measure
from benchmarks.ranks import arguments, on_ranks

BATCH, WIDTH, WORDS = 2, 32, 256
TEXT = {"vocab_size": WORDS, "max_position_embeddings": 1024}
LAYERS = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


class Case(NamedTuple):
    model: nn.Module
    loss: Callable  # of a function, `shard` or one that does nothing, to put the inputs through
    tolerance: float = 1e-4  # for gradients, relative to their norm


def built(name, **config):
    import transformers

    model = getattr(transformers, name)
    return model(model.config_class(**config))


def language_model(model, length, mask=None):
    tokens = torch.randint(WORDS, (BATCH, length))
    options = {} if mask is None else {"attention_mask": mask}
    return Case(model, lambda put: model(put(tokens, 1), labels=put(tokens, 1), **options).loss)


def llama(length, mask=None):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return language_model(built("LlamaForCausalLM", **TEXT, **LAYERS, **heads), length, mask)


def padded_llama(length):
    return llama(length, (torch.arange(length) < length - 40 * torch.arange(BATCH)[:, None]).long())


def gpt2(length):
    drops = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    size = {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    return language_model(built("GPT2LMHeadModel", **TEXT, **size, **drops), length)


def bert(length):
    model = built("BertForMaskedLM", **TEXT, **LAYERS, **NO_DROPOUT, num_attention_heads=4)
    return language_model(model, length)


def classifier(model, height, width):
    images, labels = torch.randn(BATCH, 3, height, width), torch.arange(BATCH)
    return Case(model, lambda put: model(put(images, 2), labels=labels).loss)


def vit(height):
    size = {"image_size": (height, 64), "patch_size": 4, "num_attention_heads": 4}
    return classifier(
        built("ViTForImageClassification", **size, **LAYERS, **NO_DROPOUT), height, 64
    )


def swin(height):
    size = {"image_size": (height, 64), "patch_size": 2, "window_size": 4, "embed_dim": 16}
    stages = {"depths": [2, 2], "num_heads": [2, 4], "drop_path_rate": 0.0}
    return classifier(built("SwinForImageClassification", **size, **stages), height, 64)


def segformer(height):
    stages = {"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4, "decoder_hidden_size": 16}
    drops = {"drop_path_rate": 0.0, "classifier_dropout_prob": 0.0}
    model = built("SegformerForSemanticSegmentation", **stages, **drops, num_labels=4)
    images, labels = torch.randn(BATCH, 3, height, 64), torch.randint(4, (BATCH, height, 64))
    return Case(model, lambda put: model(put(images, 2), labels=put(labels, 1)).loss)


def diffusion_unet(height):
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    images, noise = torch.randn(2, BATCH, 3, height, 16)
    steps = torch.arange(BATCH) + 10
    return Case(model, lambda put: F.mse_loss(model(put(images, 2), steps).sample, put(noise, 2)))


class UNet(nn.Module):
    """Each of its three blocks has another kind of norm."""

    def __init__(self):
        super().__init__()

        def block(*widths, norm):
            convolutions = [nn.Conv2d(width, widths[1], 3, padding=1) for width in widths]
            return nn.Sequential(
                *(m for c in convolutions for m in (c, norm(widths[1]), nn.ReLU()))
            )

        self.down = block(3, 8, norm=nn.BatchNorm2d)
        self.bottom = block(8, 16, norm=functools.partial(nn.GroupNorm, 4))
        self.widen = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.up = block(16, 8, norm=functools.partial(nn.InstanceNorm2d, affine=True))
        self.head = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.widen(self.bottom(F.max_pool2d(skip, 2)))
        return self.head(self.up(torch.cat([skip, x], 1)))


def autocast_unet(height):
    model = UNet()
    images, labels = torch.randn(BATCH, 3, height, 32), torch.randint(4, (BATCH, height, 32))

    def loss(put):
        with torch.autocast(images.device.type, torch.bfloat16):
            return F.cross_entropy(model(put(images, 2)), put(labels, 1))

    return Case(model, loss, tolerance=0.05)


# Each has its row's title, and an even and an uneven length or height.
MODELS = {
    llama: ("Llama", 512, 509),
    padded_llama: ("Llama with a padding mask", 512, 509),
    gpt2: ("GPT-2", 512, 509),
    bert: ("BERT", 512, 509),
    vit: ("ViT", 128, 124),
    swin: ("Swin", 128, 118),
    segformer: ("Segformer", 512, 490),
    diffusion_unet: ("Diffusion UNet with attention", 128, 126),
    autocast_unet: ("U-Net under autocast", 128, 126),
}


class Shares(NamedTuple):
    """The largest on any rank."""

    saved: float
    peak: float
    gathers: list[str]


def shares(mesh, build, size, strict=False):
    """Raises unless the loss and the gradients are those of one process."""
    torch.manual_seed(0)
    with ms.device(mesh.device_type):
        model, loss, tolerance = build(size)

    def run(forward):
        model.zero_grad()
        result = measure(forward, model.parameters())
        return result, torch.cat(
            [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        )

    def sharded():
        with ms.distributed.on_mesh(mesh, strict=strict):
            return loss(ms.distributed.shard)

    one, expected = run(lambda: loss(lambda tensor, dim: tensor.clone()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ms.distributed.GatherWarning)
        mine, actual = run(sharded)
    errors = (
        abs(mine.loss.item() / one.loss.item() - 1),
        (actual - expected).norm() / expected.norm(),
    )
    figures = [mine.saved / one.saved, mine.peak / one.peak, *map(float, errors)]
    largest = torch.tensor(figures, device=mesh.device_type).nan_to_num(torch.inf)
    dist.all_reduce(largest, dist.ReduceOp.MAX, mesh.get_group())
    saved, peak, *errors = largest.tolist()
    assert max(errors) < tolerance, f"the loss and the gradients are off by {errors}"
    gathers = [w for w in caught if w.category is ms.distributed.GatherWarning]
    return Shares(saved, peak, sorted({f"{w.filename}:{w.lineno}: {w.message}" for w in gathers}))


def run(only, mesh):
    def show(line):
        if dist.get_rank() == 0:
            print(line, flush=True)

    show(f"\n| On {mesh.size()} ranks | Saved, even | Saved, uneven | Peak, even | Peak, uneven |")
    show("|---|---|---|---|---|")
    for build, (title, *sizes) in MODELS.items():
        if not only or build.__name__ in only:
            even, uneven = (shares(mesh, build, size) for size in sizes)
            figures = even.saved, uneven.saved, even.peak, uneven.peak
            show(f"| {title} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")
            for gather in sorted({*even.gathers, *uneven.gathers}):
                show(f"    {gather}")


if __name__ == "__main__":
    parser = arguments()
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--only", nargs="+", choices=[build.__name__ for build in MODELS])
    options = parser.parse_args()
    for count in options.ranks:
        on_ranks(count, functools.partial(run, options.only))
