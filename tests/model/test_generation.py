"""Greedy decoding with state, against Hugging Face's own loop."""

import pytest
import torch
import transformers

import ansorlite as al

LAYERS = 2
PAST = [f"{kind}{layer}" for layer in range(LAYERS) for kind in ("keys", "values")]


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, places, *past):
        cache = transformers.DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, mask, places, cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@pytest.mark.filterwarnings("ignore")
def test_a_llama_with_left_padding_picks_the_same_tokens(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.3, **sizes, **heads)
    llama = transformers.LlamaForCausalLM(config).eval()
    ids, mask = torch.tensor([[0, 5, 9], [7, 3, 8]]), torch.tensor([[0, 1, 1], [1, 1, 1]])
    wanted = llama.generate(ids, attention_mask=mask, max_new_tokens=4, eos_token_id=None)[:, 3:]

    axes = {name: {0: "batch", 1: "new"} for name in ("ids", "places")}
    axes |= {"mask": {0: "batch", 1: "past + new"}} | {x: {0: "batch", 2: "past"} for x in PAST}
    example = ids, torch.ones(2, 5).long(), ids, *(torch.randn(2, 1, 2, 16) for _ in PAST)
    names = {"input_names": ["ids", "mask", "places", *PAST], "dynamic_axes": axes}
    torch.onnx.export(Step(llama).eval(), example, file := tmp_path / "f", dynamo=False, **names)
    ranges = {"batch": (1, 2), "new": (1, 4), "past": (0, 8)}
    model = al.compile(file, shapes=ranges, state="auto", device="cpu")

    for token in wanted.T:
        places = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        ids = model(ids, mask, places)[:, -1:].argmax(2)
        assert ids[:, 0].tolist() == token.tolist()
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
