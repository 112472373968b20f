"""Real models as ONNX files, with their published weights or with seeded ones."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

_CANDIDATES = 120  # Boxes that pass SSDlite's score threshold.
_SMALL_WEIGHT = 4096  # Elements. Biases, gains and Fourier bases have no more.

_IMAGE_AXES = {"x": {2: "height", 3: "width"}}

Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    #: Each is one run. Several have different sizes, within `shapes`.
    runs: Sequence[Inputs]
    shapes: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def feeds(self) -> list[dict[str, np.ndarray]]:
        return [{name: x.numpy() for name, x in run.items()} for run in self.runs]


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(*inputs)


def _export(
    path: Path,
    model: nn.Module,
    inputs: Inputs,
    call: Callable[..., Any] | None = None,
    axes: Mapping[str, Mapping[int, str]] | None = None,
) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Calling(model, call or model).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def _picture(size: int, channels: int = 3) -> torch.Tensor:
    """Smooth shapes with some grain. Pure noise leaves a trained network little to say."""
    coarse = torch.randn(1, channels, 7, 7)
    smooth = nn.functional.interpolate(coarse, (size, size), mode="bicubic")
    return smooth + 0.2 * torch.randn_like(smooth)


def _sentences(batch: int, length: int) -> Inputs:
    """Token inputs in BERT's vocabulary; all sentences but the first are padded."""
    ids = torch.randint(2000, 9000, (batch, length))
    mask = (torch.arange(length) < length - 3 * torch.arange(batch)[:, None]).long()
    ids[:, 0], ids[torch.arange(batch), mask.sum(1) - 1] = 101, 102
    return {"input_ids": ids * mask, "attention_mask": mask}


def _model(kind: Any, name: str, published: bool, **configuration: Any) -> Any:
    return kind.from_pretrained(name) if published else kind(kind.config_class(**configuration))


def _calibrate(model: nn.Module, x: torch.Tensor) -> nn.Module:
    """Calibrate a seeded model.

    Otherwise activations vanish, or layers that start at zero hide the others.
    """
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.3, 0.7)
            nn.init.uniform_(layer.bias, 0.0, 1.0)
    for name, parameter in model.named_parameters():
        if "layer_scale" in name:
            nn.init.uniform_(parameter, 0.1, 0.5)
    with torch.no_grad():
        model.train()(torch.cat([x, *(torch.randn_like(x) for _ in range(3))]))
    return model.eval()


def minilm(path: Path, published: bool) -> Case:
    runs = [_sentences(2, 19), _sentences(1, 7)]
    runs = [run | {"token_type_ids": torch.zeros_like(run["input_ids"])} for run in runs]
    if published:
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    else:
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        model = _model(transformers.BertModel, "", False, **sizes)
        axes = {name: {0: "batch_size", 1: "sequence_length"} for name in runs[0]}
        _export(path, model, runs[0], lambda *x: model(*x).last_hidden_state, axes)
    return Case(runs, {"batch_size": (1, 64), "sequence_length": (1, 512)})


def resnet18(path: Path, published: bool) -> Case:
    model, x = torchvision.models.resnet18(), _picture(224)
    if published:
        model.load_state_dict(
            load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        )
    _export(path, model if published else _calibrate(model, x), {"x": x})
    return Case([{"x": x}])


def distilbert(path: Path, published: bool) -> Case:
    model = _model(transformers.DistilBertModel, "distilbert/distilbert-base-uncased", published)
    _export(path, model, run := _sentences(2, 24), lambda *x: model(*x).last_hidden_state)
    return Case([run])


def vit(path: Path, published: bool) -> Case:
    name = "google/vit-base-patch16-224"
    model = _model(transformers.ViTForImageClassification, name, published, num_labels=1000)
    _export(path, model, run := {"x": _picture(224)}, lambda x: model(x).logits)
    return Case([run])


def distilgpt2(path: Path, published: bool) -> Case:
    """A prompt with an empty cache, and then one token with the cache that PyTorch gives for it."""
    model = _model(transformers.GPT2LMHeadModel, "distilbert/distilgpt2", published, n_layer=6)
    names = [f"{kind}{layer}" for layer in range(6) for kind in ("keys", "values")]

    def step(ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(6):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        places = (mask.cumsum(1) - 1)[:, past[0].shape[2] :]
        logits = model(ids, past_key_values=cache, attention_mask=mask, position_ids=places).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def inputs(count: int, past: Sequence[torch.Tensor]) -> Inputs:
        mask = torch.ones(1, past[0].shape[2] + count, dtype=torch.int64)
        ids = torch.randint(200, 3000, (1, count))
        return {"input_ids": ids, "attention_mask": mask, **dict(zip(names, past, strict=True))}

    prompt = inputs(9, [torch.zeros(1, 12, 0, 64)] * 12)
    with torch.no_grad():
        model.eval()
        _, *cache = step(*prompt.values())
    axes = {"input_ids": {1: "sequence"}, "attention_mask": {1: "past + sequence"}}
    _export(path, model, inputs(3, cache), step, axes | {name: {2: "past"} for name in names})
    return Case([prompt, inputs(1, cache)], {"past": (0, 512), "sequence": (1, 512)})


def smollm2(path: Path, published: bool) -> Case:
    """The first token's published activations pass 20,000, and its RMS norms square them."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    name, kind = "HuggingFaceTB/SmolLM2-135M", transformers.LlamaForCausalLM
    model = _model(kind, name, published, vocab_size=49152, **sizes, **heads).float()
    ids = torch.randint(200, 3000, (1, 12))
    run = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    _export(path, model, run, lambda *x: model(*x, use_cache=False).logits)
    return Case([run])


def t5(path: Path, published: bool) -> Case:
    """The encoder and the decoder, whose published activations come close to fp16's limit."""
    model = _model(transformers.T5ForConditionalGeneration, "google-t5/t5-small", published)
    source, target = torch.randint(200, 3000, (1, 16)), torch.randint(200, 3000, (1, 8))
    source[:, -1], target[:, 0] = 1, 0  # The end of the text, and the start of the answer.

    def logits(ids: torch.Tensor, answer: torch.Tensor) -> Any:
        return model(ids, decoder_input_ids=answer, use_cache=False).logits

    _export(path, model, run := {"input_ids": source, "decoder_input_ids": target}, logits)
    return Case([run])


def whisper(path: Path, published: bool) -> Case:
    model = _model(transformers.WhisperModel, "openai/whisper-tiny", published).encoder
    spectrum = nn.functional.interpolate(_picture(80, 1), (80, 3000), mode="bilinear")[0] / 2
    _export(path, model, run := {"x": spectrum}, lambda x: model(x).last_hidden_state)
    return Case([run])


def detr(path: Path, published: bool) -> Case:
    backbone = {"backbone_config": transformers.ResNetConfig(out_features=["stage4"])}
    kind = transformers.DetrForObjectDetection
    model = _model(kind, "facebook/detr-resnet-50", published, **backbone)
    _export(path, model, run := {"x": _picture(256)}, lambda x: model(x).to_tuple()[:2])
    return Case([run])


def ranged_detr(path: Path, published: bool) -> Case:
    """DETR with its post-processing: the confident queries, and their corners in pixels."""
    backbone = {"backbone_config": transformers.ResNetConfig(out_features=["stage4"])}
    kind = transformers.DetrForObjectDetection
    model = _model(kind, "facebook/detr-resnet-50", published, **backbone).eval()

    def detect(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = model(x)
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        centres, sizes = found.pred_boxes[0].split(2, 1)
        scale = torch._shape_as_tensor(x)[[3, 2, 3, 2]]
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 1) * scale
        likely = scores > scores.mean()  # A made-up picture has nothing that reaches a usual limit.
        return scores[likely], corners[likely], nn.functional.one_hot(labels[likely], 91)

    ranges = {"height": (64, 1333), "width": (64, 1333)}
    return _ranged(path, model, [(128, 160), (97, 130), (200, 120)], ranges, detect)


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = (3, 32), (32, 64), (64, 128), (128, 256)
        self.down = nn.ModuleList(self._block(*pair) for pair in widths)
        self.grow = nn.ModuleList(
            [
                nn.ConvTranspose2d(256, 128, 2, 2),
                nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(128, 64, 1)),
                nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(64, 32, 1)),
            ]
        )
        self.up = nn.ModuleList(self._block(2 * width, width) for width in (128, 64, 32))
        self.head = nn.Conv2d(32, 4, 1)

    @staticmethod
    def _block(given: int, width: int) -> nn.Module:
        layers = (
            (nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            for channels in (given, width)
        )
        return nn.Sequential(*(layer for three in layers for layer in three))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


def _dcgan() -> nn.Module:
    layers: list[nn.Module] = [nn.ConvTranspose2d(100, 512, 4, bias=False)]
    for given, width in (512, 256), (256, 128), (128, 64), (64, 3):
        layers += nn.BatchNorm2d(given), nn.ReLU(), nn.ConvTranspose2d(given, width, 4, 2, 1)
    return nn.Sequential(*layers, nn.Tanh())


def _seeded_case(make: Callable[[], nn.Module], shape: Sequence[int], path: Path, _: bool) -> Case:
    x = torch.randn(*shape)
    _export(path, _calibrate(make(), x), {"x": x})
    return Case([{"x": x}])


def ssdlite(path: Path, _: bool) -> Case:
    """SSDLite with its resize, anchors, threshold, top-k per class and non-maximum suppression."""
    make = torchvision.models.detection.ssdlite320_mobilenet_v3_large
    model, x = make(weights_backbone=None), _picture(320).sigmoid()
    heads = _Calling(model, lambda images: model.head(list(model.backbone(images).values())))
    for layer in model.head.classification_head.module_list:
        nn.init.normal_(layer[-1].weight, std=0.2)
    with torch.no_grad():
        logits = _calibrate(heads, model.transform(x)[0].tensors)(model.transform(x)[0].tensors)
    scores = logits["cls_logits"].softmax(-1)[..., 1:].flatten()
    model.score_thresh = float(scores.topk(_CANDIDATES + 1).values[-2:].mean())
    runs = [
        {"x": nn.functional.interpolate(x, size)} for size in ((320, 320), (480, 640), (333, 300))
    ]
    _export(path, model, runs[0], lambda images: tuple(model(images)[0].values()), _IMAGE_AXES)
    return Case(runs, {"height": (200, 1280), "width": (200, 1280)})


def _ranged(
    path: Path,
    model: nn.Module,
    sizes: Sequence[tuple[int, int]],
    shapes: Mapping[str, tuple[int, int]],
    call: Callable[..., Any] | None = None,
) -> Case:
    """An export whose image has a free height, width or both."""
    runs = [{"x": _picture(max(size))[..., : size[0], : size[1]].contiguous()} for size in sizes]
    axes = {dim: name for dim, name in ((2, "height"), (3, "width")) if name in shapes}
    _export(path, model, runs[0], call, {"x": axes})
    return Case(runs, shapes)


def ranged_unet(path: Path, _: bool) -> Case:
    model, ranges = _calibrate(_UNet(), _picture(64)), {"height": (8, 512), "width": (8, 512)}
    return _ranged(path, model, [(32, 48), (8, 8), (72, 40)], ranges)


class _Detector(nn.Module):
    """As YOLO: a backbone, a neck that doubles and joins, anchors from the size, and then NMS."""

    def __init__(self) -> None:
        super().__init__()
        widths = (3, 8), (8, 16), (16, 32), (32, 64), (64, 64)
        self.down = nn.ModuleList(self._block(a, b, 2) for a, b in widths)
        self.up = nn.ModuleList([self._block(128, 64, 1), self._block(96, 64, 1)])
        self.head, self.threshold = nn.Conv2d(64, 4 + 80, 1), 0.0

    @staticmethod
    def _block(given: int, width: int, stride: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(given, width, 3, stride, 1), nn.BatchNorm2d(width), nn.SiLU()
        )

    def candidates(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        maps = [x := block(x) for block in self.down]
        levels = [maps.pop()]
        for block in self.up:
            doubled = nn.functional.interpolate(levels[-1], scale_factor=2.0)
            levels.append(block(torch.cat([doubled, maps.pop()], 1)))
        rows = []
        for level, stride in zip(levels, (32, 16, 8), strict=True):
            y = self.head(level)[0]
            places = (torch.arange(n, dtype=torch.float32) + 0.5 for n in y.shape[1:])
            centres = torch.stack(torch.meshgrid(*places, indexing="ij"))
            sides = nn.functional.softplus(y[:4]) + 1
            boxes = torch.cat([centres - sides[:2], centres + sides[2:]]) * stride
            rows.append(torch.cat([boxes, y[4:].sigmoid()]).flatten(1))
        anchors = torch.cat(rows, 1).T
        return anchors[:, :4], anchors[:, 4:].amax(1)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        boxes, scores = self.candidates(x)
        boxes, scores = boxes[likely := scores > self.threshold], scores[likely]
        kept = torchvision.ops.nms(boxes, scores, 0.45)
        return boxes[kept], scores[kept]


def detector(path: Path, _: bool) -> Case:
    model, x = _Detector(), _picture(320)
    _calibrate(_Calling(model, model.candidates), x)
    with torch.no_grad():
        model.threshold = float(model.candidates(x)[1].topk(_CANDIDATES + 1).values[-2:].mean())
    ranges = {"height": (320, 1280), "width": (320, 1280)}
    return _ranged(path, model, [(320, 320), (352, 448), (640, 320)], ranges)


def recogniser(path: Path, _: bool) -> Case:
    """Convolutions over a line of text, and a bidirectional LSTM along it."""
    layers = (
        (nn.Conv2d(given, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool))
        for given, width, pool in ((3, 32, 2), (32, 64, 2), (64, 64, (8, 1)))
    )
    columns = nn.Sequential(*(layer for three in layers for layer in three))
    parts = nn.ModuleList([columns, nn.LSTM(64, 64, bidirectional=True), nn.Linear(128, 37)])

    def read(x: torch.Tensor) -> torch.Tensor:
        return parts[2](parts[1](columns(x)[:, :, 0].permute(2, 0, 1))[0]).log_softmax(-1)

    return _ranged(path, parts, [(32, 100), (32, 9), (32, 150)], {"width": (8, 1024)}, read)


def _downloaded(repository: str, name: str, published: bool) -> onnx.ModelProto:
    """A published file, or its graph with seeded weights of the same spread for the large ones."""
    file = onnx.load(hf_hub_download(repository, name))
    for tensor in () if published else file.graph.initializer:
        if (weight := onnx.numpy_helper.to_array(tensor)).size > _SMALL_WEIGHT:
            drawn = torch.randn(weight.shape).numpy() * float(f"{weight.std():.2g}")
            tensor.CopyFrom(onnx.numpy_helper.from_array(drawn, tensor.name))
    return file


def piper(path: Path, published: bool) -> Case:
    """A published voice, whose length follows from predicted durations. Its noise is set to 0."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    onnx.save(_downloaded("rhasspy/piper-voices", voice, published), path)
    scales = torch.tensor([0.0, 1.0, 0.0])
    runs = [
        {
            "input": torch.randint(1, 50, (1, n)),
            "input_lengths": torch.tensor([n]),
            "scales": scales,
        }
        for n in (3, 6, 11)
    ]
    return Case(runs, {"batch_size": (1, 1), "phonemes": (2, 256), "/Cast_output_0": (1, 2048)})


def vits(path: Path, _: bool) -> Case:
    """Piper's architecture and sizes with seeded weights, and without noise."""
    decoder = {"upsample_initial_channel": 256, "upsample_kernel_sizes": [16, 16, 8]}
    quiet = {"noise_scale": 0.0, "noise_scale_duration": 0.0, "upsample_rates": [8, 8, 4]}
    model = _model(transformers.VitsModel, "", False, **decoder, **quiet)
    runs = [{"input": torch.randint(1, 38, (1, n))} for n in (6, 3, 11)]
    _export(path, model, runs[0], lambda x: model(x).waveform, {"input": {1: "phonemes"}})
    nodes = onnx.load(path).graph.node
    peaks = {x.output[0] for x in nodes if x.op_type == "ReduceMax"}
    ends = {x.input[1] for x in nodes if x.op_type == "Range"}
    (frames,) = (x.output[0] for x in nodes if x.output[0] in ends and peaks & set(x.input))
    return Case(runs, {"phonemes": (2, 256), frames: (1, 2048)})


def kokoro(path: Path, published: bool) -> Case:
    """A published voice, less the two steps that magnify rounding.

    Its harmonics are sines of angles in the thousands, and the vocoder reads the phase of their
    spectrum, which jumps by 2π with a last bit. As published, onnxruntime's waveform changes by 40%
    when its own optimizations are turned off. So the angles are 300 times smaller, and the
    imaginary part stands in for the phase.
    """
    file = _downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", published)
    nodes = {x.name.removeprefix("/decoder/decoder/generator/"): x for x in file.graph.node}
    file.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((), np.float32), "once"))
    nodes["m_source/l_sin_gen/Mul_4"].input[1] = "once"
    nodes["Concat_3"].input[1] = nodes["Gather_5"].output[0]
    if not published:  # Seeded weights give no pitch, and a norm of silence magnifies rounding.
        file.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([150]), "pitch"))
        nodes["/encoder/F0_proj/Conv"].input[2] = "pitch"
    onnx.save(file, path)
    voice = {"style": 0.1 * torch.randn(1, 256), "speed": torch.tensor([4.0])}
    runs = [{"input_ids": torch.randint(1, 150, (1, n)), **voice} for n in (3, 4, 6)]
    return Case(runs, {"sequence_length": (3, 512), "/encoder/Cast_1_output_0": (3, 2048)})


_IMAGE = 1, 3, 224, 224
#: Each writes its file. Those here can have published weights.
PUBLISHED = {
    "all-MiniLM-L6-v2": minilm,
    "ResNet-18": resnet18,
    "DistilBERT": distilbert,
    "ViT-B16": vit,
    "DistilGPT-2": distilgpt2,
    "SmolLM2-135M": smollm2,
    "T5-small": t5,
    "Whisper-tiny": whisper,
    "DETR": detr,
    "DETR with post-processing, ranged": ranged_detr,
    "Piper, ranged": piper,
    "Kokoro, ranged": kokoro,
}
MODELS: dict[str, Callable[[Path, bool], Case]] = PUBLISHED | {
    "EfficientNet-B0": partial(_seeded_case, torchvision.models.efficientnet_b0, _IMAGE),
    "ConvNeXt-T": partial(_seeded_case, torchvision.models.convnext_tiny, _IMAGE),
    "Swin-T": partial(_seeded_case, torchvision.models.swin_t, _IMAGE),
    "U-Net": partial(_seeded_case, _UNet, (1, 3, 128, 128)),
    "DCGAN": partial(_seeded_case, _dcgan, (4, 100, 1, 1)),
    "R3D-18": partial(_seeded_case, torchvision.models.video.r3d_18, (1, 3, 8, 56, 56)),
    "SSDlite, ranged": ssdlite,
    "U-Net, ranged": ranged_unet,
    "Detector with NMS, ranged": detector,
    "Text recogniser, ranged": recogniser,
    "VITS, ranged": vits,
}
#: These exist only as published files, which are downloaded for their graphs even when seeded.
DOWNLOADED = "Piper, ranged", "Kokoro, ranged"
#: A detection near a threshold, or a frame of speech, may come or go with rounding.
FP32_ONLY = (
    "SSDlite, ranged",
    "DETR with post-processing, ranged",
    "Detector with NMS, ranged",
    "VITS, ranged",
    *DOWNLOADED,
)


def write_case(name: str, path: Path, published: bool) -> Case:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return MODELS[name](path, published)
