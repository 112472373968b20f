"""Files of format 1, which every later version must open. Never write these again."""

from pathlib import Path

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.rebuilding import renew_kernels
from ansorlite.plan.log import Log
from ansorlite.runtime import archive
from ansorlite.runtime.build import build, races
from support.graphs import normal

HERE = Path(__file__).parent


def test_a_saved_model(device):
    x, w = normal(20, 64), (np.arange(64 * 24).reshape(64, 24) % 7 - 3) / 16
    got = al.load(HERE / "version1.ansor", device=device)(x)
    np.testing.assert_allclose(got, torch.tensor(x @ w).softmax(-1), atol=1e-3)


def test_a_log():
    log = Log(HERE / "version1.jsonl")
    (matmul,), (attention,) = log.trials.values()
    ((network,),) = log.networks.values()
    assert matmul.definition == al.tasks.matmul(1024, 1024, 1024).definition
    assert (matmul.outcome, matmul.gpu) == ("ok", "NVIDIA H100 80GB HBM3")
    assert (attention.outcome, attention.schedule.knobs["block_k"]) == ("crash", 128)
    assert (len(network.schedules), len(network.times_us)) == (52, 21)


def test_a_saved_model_with_a_range(device):
    model = al.load(HERE / "version1-ranged.ansor", device=device)
    for rows in 1, 300, 1024:
        x = normal(rows, 64)
        np.testing.assert_allclose(model(x), torch.tensor(x).softmax(-1), atol=1e-6)


def test_a_saved_model_that_is_shared_with_onnxruntime(device):
    model, x = al.load(HERE / "version1-shared.ansor", device=device), normal(3, 3)
    assert [part.nodes for part in model.coverage] == [("a",), ("y",)]
    np.testing.assert_allclose(model(x), np.linalg.inv(-x), 1e-4)


def test_a_cost_model_still_predicts_the_task_that_it_was_trained_on():
    trials = al.logged_trials(HERE / "version1.jsonl", cost_model=HERE / "version1.ubj")
    assert 0.7 < trials["predicted_us"][0] / trials["measured_us"][0] < 1.4


def test_a_saved_model_with_a_racing_kernel_gets_a_safe_one():
    package = archive.load(HERE / "version1-racing.ansor")
    (binary,), (old,) = package.binaries.values(), package.plan.launches
    assert races(binary.cubin) and not package.is_checked_for(package.plan.target)
    with pytest.warns(UserWarning, match="1 outdated kernel"):
        renewed = renew_kernels(package, "it")
    (new,) = renewed.plan.launches
    assert old.schedule.knobs.items() <= new.schedule.knobs.items() and not renewed.binaries
    assert not races(build(new.spec, 90).cubin)


@pytest.mark.gpu
def test_that_model_gives_the_right_bits_every_time():
    with pytest.warns(UserWarning, match="outdated kernel|rebuilding"):
        model = al.load(HERE / "version1-racing.ansor")
    x = torch.randint(-4, 5, (16384, 512), device="cuda").float()
    wanted = x.double() @ ((torch.arange(512 * 128).view(512, 128) % 7 - 3) / 16).to(x).double()
    assert all(torch.equal(model(x), wanted.float()) for _ in range(500))


def test_a_log_with_nodes_that_were_kept_in_fp32():
    (nodes,) = Log(HERE / "version1-precision.jsonl").wide_nodes.values()
    assert list(nodes) == ["r"]


def test_a_saved_model_with_state():
    model = al.load(HERE / "version1-state.ansor", device="cpu")
    assert [model(np.float32([[x]])).item() for x in (1, 2, 4)] == [1, 3, 7]
    with pytest.raises(al.Error, match="is full"):
        model(np.float32([[8]]))
