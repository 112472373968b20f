"""Exported decoders, for ranges, against onnxruntime over a prompt and then single tokens."""

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.measure.simulation import simulate
from support import decoders
from support.building import program_of


def assert_close(got, wanted):
    for name, value in got.items():
        np.testing.assert_allclose(value, wanted[name], 1e-3, 1e-4, strict=True, err_msg=name)


@pytest.mark.parametrize(
    ("family", "exporter", "attention"),
    [
        *((name, "tracing", "sdpa") for name in ("qwen2", "qwen3", "gemma3", "phi3")),
        *((name, "tracing", "eager") for name in ("gemma", "gemma2", "phi", "gpt2")),
        ("llama", "dynamo", "sdpa"),
    ],
)
def test_the_formulas_of_a_decoder_are_right_and_its_attention_is_one_call(
    family, exporter, attention
):
    file = decoders.causal_file(family, exporter, attention)
    program = program_of(file, shapes=decoders.ranges_for(file))
    for inputs, wanted in decoders.generation_steps(file, tokens=1):
        assert_close(simulate(program, inputs, torch.device("cpu")).outputs, wanted)
    calls = program.at(program.highest_sizes).calls
    assert sum("Softmax" in call.label and "MatMul" in call.label for call in calls) == 1


@pytest.mark.parametrize(("family", "state"), [("whisper", "auto"), ("t5", None)])
def test_a_merged_decoder_generates_from_one_saved_plan(family, state, tmp_path, device):
    file = decoders.merged_file(family)
    options = {"shapes": decoders.ranges_for(file), "state": state, "device": device}
    prompt, _ = next(decoders.generation_steps(file))  # So that each branch is compared.
    al.compile(file, inputs=prompt, **options).save(tmp_path / "net.ansor")
    model = al.load(tmp_path / "net.ansor", device=device)
    for inputs, wanted in decoders.generation_steps(file):
        assert_close(model.run({name: inputs[name] for name in model.inputs}), wanted)
