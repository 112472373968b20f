"""Finding which output of a file is which input of its next call."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping, Sequence

import onnx

from ansorlite.errors import Error, expect
from ansorlite.frontend.source import Port

#: By operator and the number of its output, the inputs that the output may extend or update.
_UPDATES = {
    ("Concat", 0): (0, 1),
    **{(name, 0): (0,) for name in ("TensorScatter", "ScatterND", "ScatterElements")},
    **{(name, 1): (5,) for name in ("LSTM", "GRU", "RNN")},
    ("LSTM", 2): (6,),
    ("Attention", 1): (4,),
    ("Attention", 2): (5,),
    ("GroupQueryAttention", 1): (3,),
    ("GroupQueryAttention", 2): (4,),
    ("MultiHeadAttention", 1): (6,),
    ("MultiHeadAttention", 2): (7,),
}
_PASSES_ON = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice"}
_BEFORE = r"past_key_values|past|previous|prev|old|initial"
_AFTER = r"present_key_values|present|new|next|updated|final"


def find_pairs(
    model: onnx.ModelProto, ports: Sequence[Port], outputs: Sequence[str], state: object
) -> dict[str, str]:
    """The input for each output that is state. `state` is the user's: "auto", or such a dict."""
    inputs = [port.name for port in ports]
    if isinstance(state, str) and state == "auto":
        if found := _guess_pairs(model.graph, inputs, outputs):
            return found
        raise Error(
            f"no output among {list(outputs)} extends or updates an input; name the pairs, as in "
            "state={'output': 'input'} or --state OUTPUT=INPUT"
        )
    expect("state", state, Mapping, '"auto", or a dict of inputs by the outputs\' names')
    assert isinstance(state, Mapping)
    for output, name in state.items():
        if output not in outputs or name not in inputs:
            raise Error(
                f"state pairs {output!r} with {name!r}, but it must map one of the outputs "
                f"{list(outputs)} to one of the inputs {inputs}"
            )
    if len(set(state.values())) < len(state):
        raise Error(f"state gives one input to several outputs: {dict(state)}")
    return dict(state)


def _guess_pairs(
    graph: onnx.GraphProto, inputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, str]:
    """By names such as `present.0.key` and `past.0.key`, and else by what the nodes do."""
    by_stem = {_stem(name, _BEFORE): name for name in inputs}
    pairs = {
        y: by_stem[stem]
        for y in outputs
        if (stem := _stem(y, _AFTER)) in by_stem and stem != _words(y)
    }
    producers = {name: node for node in _nodes(graph) for name in node.output}
    for y in outputs:
        free = set(inputs).difference(pairs.values())
        if y not in pairs and (name := _updated_input(y, producers, free, set(inputs))):
            pairs[y] = name
    if len(set(pairs.values())) < len(pairs):
        raise Error(f"several outputs have the name of one input: {pairs}; name the pairs")
    return {y: pairs[y] for y in outputs if y in pairs}


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def _stem(name: str, marks: str) -> str:
    """The name's words, less the mark of time among them."""
    return re.sub(rf"(^|_)({marks})(?=_|$)", "", _words(name), count=1).strip("_")


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        if node.op_type == "If":
            yield from (inner for branch in node.attribute for inner in _nodes(branch.g))


def _updated_input(
    output: str,
    producers: Mapping[str, onnx.NodeProto],
    free: Container[str],
    inputs: Container[str],
) -> str | None:
    """The first input that reaches the output through an update, and otherwise unchanged.

    It is None if that one is no longer `free`.
    """
    pending, seen = [(output, False)], set()
    while pending:
        name, is_updated = step = pending.pop()
        if name in inputs and is_updated:
            return name if name in free else None
        if step in seen or (node := producers.get(name)) is None:
            continue
        seen.add(step)
        number = list(node.output).index(name)
        if node.op_type == "If":
            pending += ((branch.g.output[number].name, is_updated) for branch in node.attribute)
        elif node.op_type in _PASSES_ON:
            pending.append((node.input[0], is_updated))
        else:
            places = reversed(_UPDATES.get((node.op_type, number), ()))
            pending += ((x, True) for place in places for x in node.input[place : place + 1])
    return None
