"""Real libraries, unmodified, give a cpu run's values under an accelerator default.

The models are built from a config, so no test but the last needs a network.
"""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import modestack as ms

pytestmark = pytest.mark.slow

TOKENS = [[5, 17, 3, 42, 8, 11], [9, 2, 33, 7, 1, 4]]
SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "GPT2LMHeadModel": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "LlamaForCausalLM": {"intermediate_size": 32},
    "T5ForConditionalGeneration": {
        "d_ff": 32,
        "num_decoder_layers": 2,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
}


@pytest.fixture(params=["plain", "installed"])
def as_on_cpu(request, ms_device):
    """Checks that `run()` gives plain torch's values under the default, and returns them."""
    if ms_device.type == "cpu":
        pytest.skip("needs an accelerator")

    def check(run):
        torch.manual_seed(0)
        expected = run()
        if request.param == "installed":
            request.getfixturevalue("installed")
        ms.set_default_device(ms_device)
        torch.manual_seed(0)
        actual = run()
        torch.testing.assert_close(actual, expected, check_device=False, atol=1e-4, rtol=1e-3)
        return actual

    return check


@pytest.fixture(params=CONFIGS)
def load(request, transformers, tmp_path):
    """Saves a small model, and gives the call that loads it."""
    cls = getattr(transformers, request.param)
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    cls(cls.config_class(**SIZES, **tokens, **CONFIGS[request.param])).save_pretrained(tmp_path)
    pytest.importorskip("accelerate")  # Under a default device, `from_pretrained` insists on it.
    return lambda **options: cls.from_pretrained(tmp_path, **options)


def test_from_pretrained(load, as_on_cpu, ms_device):
    def run():
        model, tokens = load(), torch.tensor(TOKENS)
        return model(tokens, labels=tokens).logits, model.state_dict(), dict(model.named_buffers())

    logits, weights, _ = as_on_cpu(run)
    assert {tensor.device for tensor in (logits, *weights.values())} == {ms_device}


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2, "no_repeat_ngram_size": 2}, {"do_sample": True, "top_k": 1}],
    ids=["greedy", "beams", "sampling"],
)
def test_generate(load, options, as_on_cpu, ms_device):
    tokens = as_on_cpu(lambda: load().generate(torch.tensor(TOKENS), max_new_tokens=5, **options))
    assert tokens.device == ms_device


@pytest.mark.parametrize("workers", [0, 1])
def test_trainer_trains_evaluates_and_resumes(
    transformers, load, workers, as_on_cpu, ms_device, tmp_path
):
    pytest.importorskip("accelerate")
    rows = np.random.default_rng(0).integers(1, 64, (8, 6)).tolist()
    data = [{"input_ids": row, "labels": row} for row in rows]

    def run():
        device = torch.get_default_device()
        arguments = transformers.TrainingArguments(
            tmp_path / device.type,
            use_cpu=device.type == "cpu",
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            dataloader_num_workers=workers,
            optim="sgd",
            learning_rate=0.1,
            report_to=[],
        )
        trainer = transformers.Trainer(load(), arguments, train_dataset=data, eval_dataset=data)
        loss = trainer.train().training_loss
        resumed = transformers.Trainer(load(), arguments, train_dataset=data)
        resumed.train(resume_from_checkpoint=str(tmp_path / device.type / "checkpoint-2"))
        weights = trainer.model.state_dict(), resumed.model.state_dict()
        return loss, trainer.evaluate()["eval_loss"], *weights

    *_, weights = as_on_cpu(run)
    assert {tensor.device for tensor in weights.values()} == {ms_device}


def test_peft_saves_and_loads_an_adapter(load, as_on_cpu, ms_device, tmp_path):
    peft = pytest.importorskip("peft")

    def run():
        tokens, generator = torch.tensor(TOKENS), torch.Generator().manual_seed(0)
        model = peft.get_peft_model(load(), peft.LoraConfig(r=2)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, generator=generator)
        model.save_pretrained(tmp_path / "adapter")
        loaded = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")
        logits = [m(input_ids=tokens, labels=tokens).logits for m in (model, loaded)]
        torch.testing.assert_close(*logits)
        return logits[1], loaded.merge_and_unload().state_dict()

    assert as_on_cpu(run)[0].device == ms_device


def test_safetensors_loads_to_the_device_that_it_is_told(as_on_cpu, ms_device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    path = tmp_path / "weights.safetensors"

    def run():
        saved = {
            "a": torch.arange(6.0).view(2, 3),
            "b": torch.eye(2).bfloat16(),
            "c": torch.ones(0),
        }
        safetensors.save_file(saved, path)
        device = str(torch.get_default_device())
        with safetensors.safe_open(path, "pt", device=device) as file:
            row = file.get_slice("a")[1:]
        from_bytes = safetensors.load(safetensors.save(saved))
        return safetensors.load_file(path), safetensors.load_file(path, device), row, from_bytes

    unnamed, named, row, _ = as_on_cpu(run)
    assert all(tensor.is_cpu for tensor in unnamed.values())  # Its `device` defaults to "cpu".
    assert {tensor.device for tensor in (row, *named.values())} == {ms_device}


@pytest.mark.parametrize("options", [{}, {"use_karras_sigmas": True}], ids=["linear", "karras"])
@pytest.mark.parametrize("names_device", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "EulerDiscreteScheduler",
        "DPMSolverMultistepScheduler",
        "DPMSolverSinglestepScheduler",
        "UniPCMultistepScheduler",
    ],
)
def test_diffusers_schedulers(name, names_device, options, as_on_cpu, ms_device):
    diffusers = pytest.importorskip("diffusers")

    def run():
        scheduler = getattr(diffusers, name)(**options)
        scheduler.set_timesteps(6, device=torch.get_default_device() if names_device else None)
        noise = torch.randn(1, 2, 4, 4, generator=torch.Generator().manual_seed(0))
        sample = noise * scheduler.init_noise_sigma
        for timestep in scheduler.timesteps:
            prediction = scheduler.scale_model_input(sample, timestep).tanh()
            sample = scheduler.step(prediction, timestep, sample).prev_sample
        return sample, scheduler.add_noise(sample, noise, scheduler.timesteps[2:3])

    assert as_on_cpu(run)[0].device == ms_device


class Pictures(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        from PIL import Image

        pixels = np.random.default_rng(index).integers(0, 256, (20, 24, 3), dtype=np.uint8)
        return self.transform(Image.fromarray(pixels)), index


@pytest.mark.parametrize("start", ["fork", "spawn", None])
def test_torchvision_transforms_in_workers_and_without(start, as_on_cpu):
    v2 = pytest.importorskip("torchvision.transforms.v2")

    def run():
        steps = [
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),  # Only the cpu resizes in uint8, and rounds so.
            v2.RandomResizedCrop(16),
            v2.RandomHorizontalFlip(),
            v2.RandomRotation(20),
            v2.ColorJitter(0.2, 0.2, 0.2, 0.1),
            v2.RandAugment(),
            v2.GaussianBlur(3),
            v2.Normalize([0.5] * 3, [0.2] * 3),
            v2.RandomErasing(),
        ]
        mix = v2.RandomChoice([v2.CutMix(num_classes=4), v2.MixUp(num_classes=4)])
        loader = DataLoader(
            Pictures(v2.Compose(steps)),
            batch_size=2,
            collate_fn=v2.Compose([torch.utils.data.default_collate, mix]),
            num_workers=1 if start else 0,
            generator=torch.Generator().manual_seed(0),
            multiprocessing_context=start,
        )
        return list(loader)

    batches = as_on_cpu(run)
    assert start is None or all(tensor.is_cpu for batch in batches for tensor in batch)


def test_distilgpt2_generates_from_a_tokenizers_output(transformers, as_on_cpu, ms_device):
    pytest.importorskip("accelerate")
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot download {name}")

    def run():
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        return model.generate(**tokenizer("Once upon", return_tensors="pt"), max_new_tokens=8)

    assert as_on_cpu(run).device == ms_device
