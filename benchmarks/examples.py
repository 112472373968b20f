"""The networks that are timed, with seeded weights: the built-in ones, and other kinds."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import nn

from ansorlite.tasks import networks
from ansorlite.tasks.networks import Example
from benchmarks import detector, diffusion


class _First(nn.Module):
    """The first of a module's results."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> Any:
        return self.module(x)[0]


def _example(module: nn.Module, **inputs: torch.Tensor) -> Example:
    networks.vary_biases(module)
    return Example(module.eval(), inputs)


def _unet(batch: int) -> Example:
    latents, text = torch.randn(batch, 4, 64, 64), torch.randn(batch, *diffusion.TEXT)
    return _example(diffusion.UNet(), latents=latents, step=torch.full([batch], 500.0), text=text)


def _bert_large(batch: int) -> Example:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    return networks.bert(batch, 384, num_hidden_layers=24, **sizes)


def _convnext(batch: int) -> Example:
    import torchvision

    # Its layers are scaled by 1e-6 at first, which would hide them.
    module = torchvision.models.convnext_tiny(layer_scale=0.3)
    return _example(module, input=torch.randn(batch, 3, 224, 224))


def _densenet(batch: int) -> Example:
    import torchvision

    return networks.image_classifier(torchvision.models.densenet121(), batch, 224)


def _whisper(batch: int) -> Example:
    from transformers.models.whisper import WhisperConfig, modeling_whisper

    sizes = {"encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    encoder = modeling_whisper.WhisperEncoder(WhisperConfig.from_dict(sizes | {"d_model": 768}))
    return _example(_First(encoder), input=torch.randn(batch, 80, 3000))


def _detector(batch: int) -> Example:
    module = detector.Detector(640)
    networks.image_classifier(module.body, batch, 256)  # For its batch norms.
    return Example(module.eval(), {"input": torch.randn(batch, 3, 640, 640)})


_OTHERS: dict[str, Callable[[int], Example]] = {
    "vae_decoder": lambda n: _example(diffusion.vae_decoder(), input=torch.randn(n, 4, 32, 32)),
    "unet": _unet,
    "bert_large": _bert_large,
    "convnext_tiny": _convnext,
    "whisper_encoder": _whisper,
    "densenet121": _densenet,
    "lstm": lambda n: _example(_First(nn.LSTM(512, 512, 2)), input=torch.randn(128, n, 512)),
    "yolov8s": _detector,
}


def example(workload: str) -> Example:
    """A workload is a network's name and its batch, as in `resnet50-32`."""
    name, _, batch = workload.rpartition("-")
    if name not in _OTHERS:
        return networks.example(name, int(batch))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return _OTHERS[name](int(batch))


def add_folder(parser: argparse.ArgumentParser) -> None:
    folder = Path(tempfile.gettempdir(), "ansorlite-benchmarks")
    parser.add_argument("--folder", type=Path, default=folder, help="where ONNX files are kept")


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """A file that is made unless it is there, and was written to its end."""
    done = path.with_suffix(".done")
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not (path.exists() and done.exists()):
            make(path)
            done.touch()
    return path


def file_of(workload: str, folder: Path) -> Path:
    return made(folder / f"{workload}.onnx", lambda x: x.write_bytes(example(workload).to_onnx()))
