"""Operators keep PyTorch's meaning, also for values other than those that they were compiled on."""

import json
import math
from random import Random

import pytest
import torch
from torch.nn import functional

import ansorlite as al
from benchmarks import opinfo
from support.modules import Function


def is_eager(function, examples, inputs, rtol=1e-5, atol=0):
    got = al.compile(Function(function).eval(), inputs=examples, device="cpu")(*inputs)
    torch.testing.assert_close(got, function(*inputs), rtol=rtol, atol=atol, equal_nan=True)


def test_functions_keep_their_digits_at_the_ends_of_their_ranges():
    def function(x):
        names = "log1p", "expm1", "erfc", "sign", "signbit"
        return (
            *(getattr(torch, name)(x) for name in names),
            functional.logsigmoid(x),
            torch.logaddexp(x, x),
            torch.atan2(x * 0, x),
            x % 0.3,
            x.log2().floor(),
            x.logcumsumexp(0),
            x.diag().diagonal(),
            x.diag().diagonal_scatter(x[1:], -1),
        )

    x = torch.tensor([-200, -1, -1e-10, -0.0, 1e-10, 5, 200, 2.0**29, math.inf, math.nan])
    is_eager(function, (torch.linspace(0.1, 0.9, len(x)),), (x,))


def test_python_numbers_and_integers_are_not_rounded():
    def function(double, half, whole):
        return (
            double + 1700000001.0,
            double.clamp(min=0.1) * torch.full_like(double, 1 / 3),
            half * 1e-8,
            torch.div(whole, 3, rounding_mode="trunc"),
            (whole > 0).cumsum(0),
            ((whole > 1) + (whole > 2)) * whole,
            half.sum(dtype=torch.float32),
        )

    inputs = (
        torch.tensor([0.0, 1.0], dtype=torch.float64),
        torch.tensor([6e4, 6e4], dtype=torch.float16),
        torch.tensor([2**40 + 1, -(2**40) - 1]),
    )
    is_eager(function, tuple(map(torch.ones_like, inputs)), inputs, rtol=0)


def test_rows_of_attention_that_are_all_hidden_give_zeros():
    def function(q, mask):
        bias = torch.where(mask, 0.0, -math.inf)
        return tuple(functional.scaled_dot_product_attention(q, q, q, m) for m in (mask, bias))

    torch.manual_seed(0)
    q, mask = torch.randn(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool)
    is_eager(function, (q, mask), (q, mask.tril(-1)), atol=1e-5)


def test_arguments_that_the_exporter_ignores_are_kept():
    def function(image, places):
        row = image.flatten()[:4]
        return (
            functional.avg_pool2d(image, 2, padding=1, ceil_mode=True, divisor_override=3),
            functional.interpolate(image, scale_factor=1.7),
            functional.interpolate(image, scale_factor=(1.1, 1.5), mode="bilinear"),
            functional.cross_entropy(image[0, 0, :4], places, label_smoothing=0.2),
            row.scatter_reduce(0, places, row, "mean", include_self=False),
            image.transpose(2, 3)[..., 1:].as_strided((2, 3), (1, 4), 2),
        )

    torch.manual_seed(0)
    image, places = torch.randn(1, 1, 5, 6), torch.tensor([0, 0, 3, 0])
    is_eager(function, (image, torch.arange(4)), (image, places), atol=1e-6)


def test_an_operator_without_a_right_translation_is_refused_by_name():
    with pytest.raises(al.Error, match=r"aten\.histc\.default is not supported"):
        al.extract_tasks(Function(lambda x: x.histc(4, 0, 1)).eval(), inputs=torch.rand(9))


@pytest.mark.parametrize("way", opinfo.WAYS)
def test_a_sample_of_pytorchs_own_tests_is_right(way):
    stored = json.loads(opinfo.RESULTS.read_text())["module"]
    names = [n for n in stored if opinfo.verdict(stored[n]) == "right" and n in opinfo.operators()]
    for name in Random(way).sample(names, 2):
        assert opinfo.verdict(row := opinfo.run_operator(name, way)) == "right", (name, row)


def test_the_counts_in_the_docs_are_those_of_the_stored_run_and_none_is_wrong():
    page, results = opinfo.PAGE.read_text(), json.loads(opinfo.RESULTS.read_text())
    assert opinfo.filled(page, results) == page
    verdicts = {opinfo.verdict(row) for way in opinfo.WAYS for row in results[way].values()}
    assert verdicts.isdisjoint({"wrong", "crashed"})
