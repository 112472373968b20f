"""A PyTorch module is taken wherever a network is, and agrees with eager PyTorch."""

import pytest
import torch
from torch import nn

import ansorlite as al
from ansorlite.frontend import modules
from support.modules import Function


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x, unused, mask=None):
        y = self.linear(x) * mask
        return {"linear": y.relu(), "x": x, "nothing": None, "pair": (y, y)}


def close(got, expected):
    torch.testing.assert_close(got, expected.detach(), rtol=1e-5, atol=1e-5)


def test_a_module_is_compiled_with_its_weights_as_they_were(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)
    module, (example, x) = nn.Sequential(*layers).eval().to(device), torch.randn(2, 1, 3, 6, 6)
    module[1].running_var.uniform_(0.5, 2)
    model = al.compile(module, inputs=example.to(device), device=device)
    expected = module(x.to(device))
    module[4].weight.data.zero_()
    assert (model.inputs, model.outputs, len(model.sources)) == (["input"], ["output"], 2)
    close(model(x.to(device)), expected)


def test_inputs_and_outputs_have_the_modules_names():
    module, same = Named(), torch.randn(2, 6)
    model = al.compile(
        module, inputs={"mask": same, "x": same, "unused": same.numpy()}, device="cpu"
    )
    inputs = dict(zip(["mask", "x", "unused"], torch.randn(3, 2, 6), strict=True))
    got, expected = model.run(inputs), module(**inputs)
    assert list(got) == ["linear", "output.x", "pair.0", "pair.1"]
    for y, wanted in zip(
        got.values(), [expected["linear"], inputs["x"], *expected["pair"]], strict=True
    ):
        close(y, wanted)


def test_a_modules_own_results_are_exact_and_leave_it_as_it_was(device):
    class Counting(nn.Conv2d):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.bias.add_(1)
            return {"y": super().forward(x.mul_(2)), "narrow": x.bfloat16()}

    module, x = Counting(64, 64, 3, device=device), torch.randn(2, 64, 16, 16, device=device)
    bias, before = module.bias.clone(), x.clone()
    results = modules.results_of(module, {"x": x}, 1)
    expected = torch.conv2d(2 * x.double(), module.weight.double(), bias.double() + 1)
    close(torch.from_numpy(results["y"]), expected.float().cpu())
    assert results["narrow"].dtype.name == "bfloat16"
    assert module.calls == 0 and module.bias.equal(bias) and x.equal(before)
    assert torch.backends.cudnn.allow_tf32


def test_a_tiny_epsilon_is_kept_and_a_split_is_no_sequence():
    module = Function(lambda x: torch.cat((x / (x * x + 1e-12).sqrt()).split(2)[::-1]))
    x = torch.tensor([0.0, 1e-6, 1.0])
    close(al.compile(module, inputs=(x,), device="cpu")(x), module(x))


def test_a_transformer_layer_is_cut_into_tasks_and_tuned(ray):
    torch.manual_seed(0)
    module = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    x = torch.randn(1, 16, 32)
    model = al.tune_network(module, inputs=x, trials=0, device="cpu")
    close(model(x), module(x))
    assert model.report.error < 1e-5
    assert sum("Softmax" in task.name for task in al.extract_tasks(module, inputs=x)) == 1


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (nn.ReLU(), None, "needs example inputs"),
        (nn.ReLU(), (3,), "'input' must be a tensor"),
        (nn.ReLU(), {"y": torch.ones(2)}, "unexpected keyword argument 'y'"),
        (nn.BatchNorm1d(3), torch.ones(2, 3), r"changes .* call its eval\(\)"),
        (nn.Dropout(), torch.ones(2, 3), "training"),
        (Function(lambda x: x.add_(1) * 2), torch.ones(2), "changes"),
        (Function(lambda x: x if x.sum() > 0 else -x), torch.ones(2), "cannot export"),
        (Function(torch.view_as_complex), torch.ones(3, 2), "is complex"),
        (Function(lambda x: (x, "text")), torch.ones(2), "'output.1' is a str, not a tensor"),
    ],
)
def test_what_cannot_be_compiled_faithfully_is_refused(module, inputs, message):
    with pytest.raises(al.Error, match=message):
        al.extract_tasks(module, inputs=inputs)
