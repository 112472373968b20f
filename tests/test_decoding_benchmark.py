"""The decoding benchmark's files, loops and checks, on a tiny Llama."""

from collections import Counter
from functools import partial

import onnx
import pytest
import torch

import ansorlite as al
from benchmarks import decoders, decoding, generators

WORKLOAD = decoding.Workload("tiny", batch=2, context=5, steps=2)


@pytest.fixture(scope="module")
def reference():
    return decoding.reference_logits(WORKLOAD, WORKLOAD.steps, "cpu")


def test_our_loop_gives_the_logits_of_the_model_that_was_exported(reference, tmp_path, monkeypatch):
    monkeypatch.setattr(generators, "CHUNK", 3)
    decoders.export(decoders.seeded_model("tiny", "cpu").float(), path := tmp_path / "tiny.onnx")
    graph = onnx.load(path).graph
    assert [x.name for x in graph.input][2:4] == ["position_ids", "past_key_values.0.key"]
    weights = {x.name for x in graph.initializer}
    assert Counter(node.op_type for node in graph.node if weights & set(node.input)) == {
        "Gather": 1,
        "MatMul": 15,
        "Mul": 5,
    }
    shapes = {"batch": 2, "past": (0, 8), "sequence": (1, 3)}
    model = al.compile(path, shapes=shapes, state="auto", device="cpu")
    tokens, expected = reference
    ours = generators.Ours(model, 2, 8, tokens.device)
    assert decoding.worst_error(decoding.forced_logits(ours, tokens, 5), expected) < 1e-4
    assert ours.ids[:, 0].tolist() == expected[:, -1].argmax(1).tolist()


@pytest.mark.parametrize("side", decoding.PEERS)
def test_each_peer_gives_the_models_logits_text_after_text(side, reference, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tokens, expected = reference
    peer = decoding.make_peer(side, WORKLOAD, False, "cpu")
    for _ in range(2):
        assert decoding.worst_error(decoding.forced_logits(peer, tokens, 5), expected) < 1e-2


def test_sessions_that_share_their_state_are_caught(reference):
    class Sum(generators.Generator):
        def __init__(self, total=None):
            super().__init__(2, "cpu")
            self.total = torch.zeros(2, 1) if total is None else total

        def start(self, prompt):
            return self.total.copy_(prompt.sum(1, keepdim=True))

        def step(self):
            return self.total.add_(self.ids)

    assert decoding.sessions_agree(Sum, reference[0], 5)
    assert not decoding.sessions_agree(partial(Sum, torch.zeros(2, 1)), reference[0], 5)


def test_rows_of_one_model_are_tuned_once_and_get_the_peers_that_suit_them():
    sides = [decoding.OURS, "hugging-face", "module-masked"]
    assert decoding.plan_jobs(["smollm2-1", "gpt2-8", "smollm2-prompt"], sides) == [
        "ansorlite smollm2-1 smollm2-prompt",
        "ansorlite gpt2-8",
        "hugging-face smollm2-1",
        "module-masked smollm2-1",
        "hugging-face gpt2-8",
        "hugging-face smollm2-prompt",
    ]


def test_a_step_of_llama_reads_its_published_parameters_and_its_cache():
    cache = 16 * 2 * 8 * 64 * 1024
    assert decoding.bytes_read(decoding.Workload("llama-1b")) == 2 * (1_235_814_400 + cache)
