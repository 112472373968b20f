"""Named networks, built locally with seeded weights."""

from __future__ import annotations

import importlib
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ansorlite.errors import Error


@dataclass(frozen=True)
class Example:
    """A PyTorch module in inference mode, with inputs that are valid for it."""

    module: nn.Module
    inputs: dict[str, torch.Tensor]

    def to_onnx(
        self, *, opset: int = 17, dynamo: bool = False, dimensions: Sequence[str | None] = ()
    ) -> bytes:
        """Export the module; the TorchScript exporter is the default because it is much quicker.

        `dimensions` names those of every input's first ones that it leaves open.
        """
        arguments = tuple(self.inputs.values())
        options: dict[str, Any] = {
            "input_names": list(self.inputs),
            "output_names": ["output"],
            "opset_version": opset,
            "dynamo": dynamo,
        }
        if axes := {number: name for number, name in enumerate(dimensions) if name}:
            options["dynamic_axes"] = dict.fromkeys(self.inputs, axes)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if dynamo:
                program = torch.onnx.export(self.module, arguments, verbose=False, **options)
                assert program is not None
                return bytes(program.model_proto.SerializeToString())
            file: Any = io.BytesIO()
            torch.onnx.export(self.module, arguments, file, **options)
            return bytes(file.getvalue())


class _Tiny(nn.Module):
    """A convolution, a depthwise residual block and a classifier."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()
        )
        self.block = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.ReLU6(), nn.Conv2d(32, 32, 1)
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))

    def forward(self, image: torch.Tensor) -> Any:
        features = self.stem(image)
        return self.head(features + self.block(features))


class _Encoder(nn.Module):
    """A transformer with positional inputs and its hidden states as the only output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def _need(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise Error(f"this network needs {package}: pip install {package}") from error


def image_classifier(module: nn.Module, batch: int, size: int) -> Example:
    """Calibrate the batch norms, without which seeded activations vanish or explode."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            # Modest gains and positive shifts, as trained networks have. With the initial values
            # a deep network is chaotic, and amplifies any rounding whoever computes it.
            nn.init.uniform_(layer.weight, 0.3, 0.7)
            nn.init.uniform_(layer.bias, 0.0, 1.0)
    with torch.no_grad():
        module.train()(torch.randn(8, 3, size, size))
    return Example(module.eval(), {"input": torch.randn(batch, 3, size, size)})


def _vit(batch: int) -> Example:
    module = _need("torchvision").models.vit_b_16()
    nn.init.normal_(module.heads.head.weight, std=0.02)  # Zeros at first, as the output would be.
    vary_biases(module)
    return Example(module.eval(), {"input": torch.randn(batch, 3, 224, 224)})


def vary_biases(module: nn.Module) -> None:
    """Zero biases and unit gains would hide faults."""
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.05 * torch.randn_like(parameter)


def _torchvision(name: str, batch: int) -> Example:
    return image_classifier(_need("torchvision").models.get_model(name), batch, 224)


def bert(batch: int, sequence: int = 128, **configuration: Any) -> Example:
    """BERT-base unless configured otherwise; the last eighth of each sequence is padding."""
    transformers = _need("transformers")
    config = transformers.BertConfig(**configuration)
    model = transformers.BertModel(config, add_pooling_layer=False)
    vary_biases(model)
    mask = torch.ones(batch, sequence, dtype=torch.int64)
    mask[:, sequence - sequence // 8 :] = 0
    tokens = torch.randint(config.vocab_size, (batch, sequence))
    return Example(_Encoder(model).eval(), {"input_ids": tokens, "attention_mask": mask})


def gpt2(batch: int, sequence: int = 128, **configuration: Any) -> Example:
    """GPT-2's hidden states for a whole prompt, without a key-value cache."""
    transformers = _need("transformers")
    config = transformers.GPT2Config(use_cache=False, **configuration)
    model = transformers.GPT2Model(config)
    vary_biases(model)
    tokens = torch.randint(config.vocab_size, (batch, sequence))
    return Example(
        _Encoder(model).eval(), {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    )


NETWORKS: dict[str, Callable[..., Example]] = {
    "tiny": lambda batch: image_classifier(_Tiny(), batch, 32),
    "resnet18": partial(_torchvision, "resnet18"),
    "resnet50": partial(_torchvision, "resnet50"),
    "mobilenet_v2": partial(_torchvision, "mobilenet_v2"),
    "bert": bert,
    "gpt2": gpt2,
    "vit_b_16": _vit,
}


def dimensions(name: str) -> tuple[str, ...]:
    """The dimensions of a built-in network's inputs that can be chosen, in order."""
    return ("batch", "sequence") if NETWORKS[name] in (bert, gpt2) else ("batch",)


def example(name: str, batch: int = 1, **sizes: int) -> Example:
    """Build a named network. Its weights depend on the name and PyTorch's version alone."""
    if name not in NETWORKS:
        raise Error(f"no network is named {name!r}; the names are {', '.join(NETWORKS)}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return NETWORKS[name](batch, **sizes)
