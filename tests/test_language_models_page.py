"""The examples of docs/language-models.md, one after another, on a tiny Llama."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import ansorlite as al
from benchmarks import text
from support.decoders import causal_model

PAGE = Path(__file__).parent.parent / "docs" / "language-models.md"
README = PAGE.parent.parent / "README.md"


@pytest.mark.filterwarnings("ignore")
def test_they_generate_hugging_faces_tokens(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export, tune, loop = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
    short = re.findall(r"```python\n(.*?)```", README.read_text(), re.S)[1]
    *same, call = short.replace("llm", "model").splitlines()
    assert tune.splitlines()[:2] == same
    tune = tune.replace("tune_network", "compile").replace("seconds=120", f"device={device!r}")
    tune = tune.replace("4096", "8").replace("512", "4").replace("(1, 8)", "2")
    llm = causal_model("llama")
    ids, mask = torch.tensor([[0, 5, 9], [7, 3, 8]]), torch.tensor([[0, 1, 1], [1, 1, 1]])
    wanted = llm.generate(ids, attention_mask=mask, max_new_tokens=3, eos_token_id=None)[:, 3:]
    scope = {"al": al, "torch": torch, "transformers": transformers, "llm": llm}
    scope |= {"ids": ids.to(device), "mask": mask.to(device)}
    exec(export + tune.partition("model.save")[0] + loop.replace("count=20", "count=3"), scope)
    assert scope["tokens"].tolist() == wanted.tolist()
    assert text.generate(scope["model"], ids, mask, 2).tolist() == wanted[:, :2].tolist()
    scope["model"].reset()
    exec(call, scope := scope | {"positions": (scope["mask"].cumsum(1) - 1).clamp(min=0)})
    assert scope["logits"][:, -1].argmax(1).tolist() == wanted[:, 0].tolist()
