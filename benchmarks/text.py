"""Greedy text from published weights, against Hugging Face's in fp32. It needs no GPU."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

import ansorlite as al
from benchmarks import decoders

PROMPTS = "Once upon a time, there was", "Gravity is"


def generate(model: al.Model, ids: torch.Tensor, mask: torch.Tensor, count: int) -> torch.Tensor:
    """`count` more tokens for each of the prompts, which are padded on the left."""
    mask = torch.nn.functional.pad(mask, (0, count), value=1)
    positions, session, start, text = (mask.cumsum(1) - 1).clamp(min=0), model.session(), 0, []
    for _ in range(count):
        end = start + ids.shape[1]
        ids, start = session(ids, mask[:, :end], positions[:, start:end]).argmax(2), end
        text.append(ids)
    return torch.cat(text, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="on the hub")
    parser.add_argument("--tokens", type=int, default=12, help="to generate for each prompt")
    parser.add_argument("--precision", default="fp16")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    given = tokenizer(list(PROMPTS), padding=True, return_tensors="pt")
    batch, length = given.input_ids.shape
    decoder = transformers.AutoModelForCausalLM.from_pretrained(options.name, dtype=torch.float32)
    greedy = {"do_sample": False, "max_new_tokens": options.tokens, "eos_token_id": None}
    wanted = decoder.generate(**given, **greedy)[:, length:]
    shapes = {"batch": batch, "past": (0, length + options.tokens), "sequence": (1, length)}
    with tempfile.TemporaryDirectory() as folder:
        decoders.export(decoder.requires_grad_(False), path := Path(folder, "decoder.onnx"))
        model = al.compile(path, shapes=shapes, precision=options.precision, state="auto")
    got = generate(model, given.input_ids, given.attention_mask, options.tokens)
    for prompt, tokens in zip(PROMPTS, got, strict=True):
        print(repr(prompt + str(tokenizer.decode(tokens))))
    if not torch.equal(got, wanted):
        raise SystemExit(f"Hugging Face gives {tokenizer.batch_decode(wanted)}")
    print("Hugging Face gives the same tokens.")


if __name__ == "__main__":
    main()
