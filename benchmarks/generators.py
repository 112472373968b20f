"""Greedy generation by ansorlite and by its peers, behind one interface.

Each takes a prompt and then single tokens, computes the same logits, and picks by `torch.argmax`.
None waits for the GPU.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention, silu

import ansorlite as al
from benchmarks.decoders import cache_shape

#: The most tokens of a prompt that ansorlite takes in one call.
CHUNK = 512


class Generator(ABC):
    def __init__(self, batch: int, device: torch.device) -> None:
        #: The tokens that were last picked, which the next step reads.
        self.ids = torch.zeros(batch, 1, dtype=torch.int64, device=device)

    @abstractmethod
    def start(self, prompt: torch.Tensor) -> torch.Tensor:
        """Forget the text so far, read the prompt and pick. Returns the last token's logits."""

    @abstractmethod
    def step(self) -> torch.Tensor:
        """Read `ids` and pick the next. Returns their logits."""

    def _pick(self, logits: torch.Tensor) -> torch.Tensor:
        torch.argmax(last := logits[:, -1], 1, keepdim=True, out=self.ids)
        return last


class Ours(Generator):
    def __init__(self, model: al.Model, batch: int, capacity: int, device: torch.device) -> None:
        super().__init__(batch, device)
        self.session, self._length = model.session(), 0
        self._mask = torch.ones(batch, capacity, dtype=torch.int64, device=device)
        self._positions = torch.arange(capacity, device=device).repeat(batch, 1)
        # Each step's positions, in rows that start at aligned addresses.
        self._each_position = self._positions.T.repeat(1, 2)[:, :batch, None].unbind()

    def start(self, prompt: torch.Tensor) -> torch.Tensor:
        self.session.reset()
        self._length = 0
        for ids in prompt.split(CHUNK, 1):
            places = self._positions[:, self._length : self._length + ids.shape[1]]
            logits = self.session.run(self._inputs(ids, places))["logits"]
            self._length += ids.shape[1]
        return self._pick(logits)

    def step(self) -> torch.Tensor:
        logits = self.session.run(self.step_inputs())["logits"]
        self._length += 1
        return self._pick(logits)

    def step_inputs(self) -> dict[str, torch.Tensor]:
        return self._inputs(self.ids, self._each_position[self._length])

    def _inputs(self, ids: torch.Tensor, places: torch.Tensor) -> dict[str, torch.Tensor]:
        mask = self._mask[:, : self._length + ids.shape[1]]
        return {"input_ids": ids, "attention_mask": mask, "position_ids": places}


class Peer(Generator):
    """Runs eagerly, until `compile_start` or `compile_steps` puts that part in a CUDA graph."""

    def __init__(self, batch: int, device: torch.device) -> None:
        super().__init__(batch, device)
        self._length = 0
        self._start: Callable[[torch.Tensor], torch.Tensor] = self._start_eagerly
        self._steps: dict[int, Callable[[], torch.Tensor]] = {}

    @abstractmethod
    def _prompt_logits(self, prompt: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def _step_logits(self, ids: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def _compiled_steps(self, lengths: range) -> dict[int, Callable[[], torch.Tensor]]:
        """A step for each of these lengths of the text before it."""

    def start(self, prompt: torch.Tensor) -> torch.Tensor:
        self._length = prompt.shape[1]
        return self._start(prompt)

    def step(self) -> torch.Tensor:
        self._length += 1
        return self._steps[self._length - 1]()

    def compile_start(self, prompt: torch.Tensor) -> None:
        self.start(prompt)
        logits, held = _compiled(self._prompt_logits), prompt.clone()
        replay = _captured(lambda: self._pick(logits(held)))

        def start(given: torch.Tensor) -> torch.Tensor:
            held.copy_(given)
            return replay()

        self._start = start

    def compile_steps(self, prompt: torch.Tensor, count: int) -> None:
        self.start(prompt)
        self._steps = self._compiled_steps(range(self._length, self._length + count))

    def _start_eagerly(self, prompt: torch.Tensor) -> torch.Tensor:
        return self._pick(self._prompt_logits(prompt))

    def _one_graph(self, lengths: range) -> dict[int, Callable[[], torch.Tensor]]:
        logits = _compiled(self._step_logits)
        return dict.fromkeys(lengths, _captured(lambda: self._pick(logits(self.ids))))


def _compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return torch.compile(function, fullgraph=True, options={"coordinate_descent_tuning": True})


def _captured(
    function: Callable[[], torch.Tensor], warm_ups: int = 2, pool: Any = None
) -> Callable[[], Any]:
    """The function as a CUDA graph, on the current stream. On the CPU it stays as it is."""
    for _ in range(warm_ups):
        function()
    if not torch.cuda.is_available():
        return function
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    result = function()
    graph.capture_end()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


class HuggingFace(Peer):
    """The model with a static cache that is just long enough."""

    def __init__(self, model: Any, batch: int, capacity: int, all_logits: bool) -> None:
        super().__init__(batch, model.device)
        self._cache = transformers.StaticCache(model.config, max_cache_len=capacity)
        self._model = partial(model, past_key_values=self._cache, logits_to_keep=1 - all_logits)

    def _prompt_logits(self, prompt: torch.Tensor) -> torch.Tensor:
        layer: Any
        for layer in self._cache.layers:  # `reset` would clear the keys too, which nothing needs.
            layer.cumulative_length.zero_()
        return self._step_logits(prompt)

    def _step_logits(self, ids: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._model(ids).logits
        return logits

    def _compiled_steps(self, lengths: range) -> dict[int, Callable[[], torch.Tensor]]:
        return self._one_graph(lengths)


class _Layer(nn.Module):
    def __init__(self, layer: Any, shape: tuple[int, int, int, int]) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        siblings = attention.q_proj, attention.k_proj, attention.v_proj
        self.qkv = torch.cat([product.weight for product in siblings])
        self.bias = None if siblings[0].bias is None else torch.cat([x.bias for x in siblings])
        self.gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        self.output, self.down = attention.o_proj, mlp.down_proj
        self.first_norm, self.second_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.keys, self.values = (self.qkv.new_zeros(shape) for _ in range(2))

    def forward(
        self, x: torch.Tensor, places: torch.Tensor, turn: torch.Tensor, attend: Callable[..., Any]
    ) -> torch.Tensor:
        _, shared, _, width = self.keys.shape
        heads = linear(self.first_norm(x), self.qkv, self.bias).unflatten(2, (-1, width))
        q, k, v = heads.transpose(1, 2).split([heads.shape[2] - 2 * shared, shared, shared], 1)
        q, k = (y * turn[0] + y.roll(width // 2, 3) * turn[1] for y in (q, k))
        self.keys[:, :, places], self.values[:, :, places] = k, v
        x = x + self.output(attend(q, self.keys, self.values).transpose(1, 2).flatten(2))
        gate, up = linear(self.second_norm(x), self.gate_up).chunk(2, 2)
        result: torch.Tensor = x + self.down(silu(gate) * up)
        return result


class Plain(Peer):
    """A Llama written for speed: merged products, rotary tables, a static cache written in place.

    With `masked`, one graph serves all steps. Otherwise each length has its own, in which flash
    attention reads only the live keys.
    """

    KINDS = "llama", "qwen2"

    def __init__(
        self, model: Any, batch: int, capacity: int, all_logits: bool, masked: bool
    ) -> None:
        super().__init__(batch, model.device)
        capacity += not masked  # A slice that is the whole cache would be compiled anew.
        body, shape = model.model, cache_shape(model.config, batch, capacity)
        self._layers = [_Layer(layer, shape) for layer in body.layers]
        self._embed, self._norm, self._head = body.embed_tokens, body.norm, model.lm_head
        self._places = torch.arange(capacity, device=model.device)
        cos, sin = body.rotary_emb(body.norm.weight, self._places[None])
        sin[..., : shape[3] // 2] *= -1
        self._turns, self._position = torch.cat([cos, sin]), self._places[:1].clone()
        self._all_logits, self._masked = all_logits, masked

    def _logits(
        self, ids: torch.Tensor, places: torch.Tensor, live: int | None, **attention: Any
    ) -> torch.Tensor:
        def attend(q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            k, v = keys[:, :, :live], values[:, :, :live]
            return scaled_dot_product_attention(q, k, v, enable_gqa=True, **attention)

        x, turn = self._embed(ids), self._turns[:, places]
        for layer in self._layers:
            x = layer(x, places, turn, attend)
        logits: torch.Tensor = self._head(self._norm(x if self._all_logits else x[:, -1:]))
        self._position.copy_(places[-1:] + 1)
        return logits

    def _prompt_logits(self, prompt: torch.Tensor) -> torch.Tensor:
        count = prompt.shape[1]
        return self._logits(
            prompt, torch.arange(count, device=prompt.device), count, is_causal=True
        )

    def _step_logits(self, ids: torch.Tensor) -> torch.Tensor:
        mask = (self._places <= self._position).view(1, 1, 1, -1)
        return self._logits(ids, self._position, None, attn_mask=mask)

    def _compiled_steps(self, lengths: range) -> dict[int, Callable[[], torch.Tensor]]:
        if self._masked:
            return self._one_graph(lengths)
        logits = _compiled(lambda ids, live: self._logits(ids, self._position, live.shape[0]))

        def step(length: int) -> torch.Tensor:
            live = torch.empty(length + 1)
            torch._dynamo.mark_dynamic(live, 0)
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return self._pick(logits(self.ids, live))

        pool = torch.cuda.graph_pool_handle() if self.ids.is_cuda else None
        return {n: _captured(partial(step, n), 2 * (n == lengths[0]), pool) for n in lengths}
