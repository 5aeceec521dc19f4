"""`StackModule` against a reference training loop, its schedules, and compilation."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from surefoot.data.batches import ShuffledBatches
from surefoot.data.bundled import Digits
from surefoot.data.fit_data import StackDataModule
from surefoot.data.splits import Fold
from surefoot.experiment.compose import compose_run_config
from surefoot.hashing import derive_seed
from surefoot.models.mlp import MLP
from surefoot.models.wide_resnet import WideResNet
from surefoot.nn.heads import create_default_head
from surefoot.nn.network import Activations
from surefoot.nn.regularizers import L1, MaxNorm
from surefoot.training.callbacks.best_weights import BestWeights
from surefoot.training.callbacks.history import History
from surefoot.training.module import StackModule
from surefoot.training.optimization.optimizers import compute_lr_factor
from surefoot.training.optimization.regularization import Regularization
from surefoot.training.precision import PrecisionPolicy
from surefoot.training.trainer import TrainerPlan

# The linear schedule from a learning rate of 0.1 over 8 steps: 0.8 steps of warm-up, 7.2 of decay.
LEARNING_RATES = [0.1, *(0.1 * remaining_steps / 7.2 for remaining_steps in range(7, 0, -1))]
L1_STRENGTH = 1e-3
MAX_NORM = 1


@pytest.mark.parametrize(
    ("schedule", "expected_by_step"),
    [
        ("constant", {0: 1, 99: 1}),
        ("linear", {0: 0.1, 4: 0.5, 9: 1, 10: 1, 55: 0.5, 91: 0.1, 100: 0, 130: 0}),
        ("cosine", {0: 1, 25: 0.853553, 50: 0.5, 100: 0, 130: 0}),
    ],
)
def test_compute_lr_factor_matches_closed_form(schedule, expected_by_step):
    actual_by_step = {step: compute_lr_factor(schedule, 100, step) for step in expected_by_step}
    assert actual_by_step == pytest.approx(expected_by_step, abs=1e-6)


def train_reference_network(network, x, y, row_weights, batch_indices):
    """Train one network in a plain loop, with an L1 penalty and a max-norm constraint."""
    weight_matrices = [network.hidden1[0].weight, network.head.weight]
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, nesterov=True)
    for indices, learning_rate in zip(batch_indices, LEARNING_RATES, strict=True):
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        losses = functional.cross_entropy(network(x[indices]), y[indices], reduction="none")
        penalty = L1_STRENGTH * sum(weight.abs().sum() for weight in weight_matrices)
        loss = (losses * row_weights[indices]).mean() + penalty
        loss.backward()
        optimizer.step()
        for weight in weight_matrices:
            weight.data.renorm_(2, 0, MAX_NORM)


@pytest.mark.slow
@pytest.mark.parametrize("member_count", [1, 2])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("fuses_epochs", [True, False])
def test_fit_stack_matches_a_reference_loop_for_each_member(member_count, precision, fuses_epochs):
    config = compose_run_config(
        ["trainer=cpu", "trainer.max_epochs=2", f"trainer.precision={precision}"]
    )
    recipe = config.model.recipe.replace_fields(
        optimizer="nesterov", learning_rate=0.1, checkpoint="last"
    )
    data = Digits(None).prepare_and_setup()
    x = data.inputs / 255
    y = torch.as_tensor(data.targets)
    train_indices = data.splits.train[:256]
    row_weights = np.random.default_rng(0).uniform(1, 5, len(x))
    activations = Activations(hidden_noise=())
    networks = [MLP([1, 8, 8], 10, activations, [16]) for _ in range(member_count)]
    reference_networks = copy.deepcopy(networks)

    module = StackModule(networks, create_default_head(data.task), recipe)
    history = History([False] * member_count)
    regularization = Regularization([L1(L1_STRENGTH), MaxNorm(MAX_NORM)], module.stack.list_weights)
    folds = [Fold(train_indices, train_indices[:0])] * member_count
    stack_data = StackDataModule(x, y, folds, 64, 0, weights=row_weights)
    plan = TrainerPlan(config.trainer, {} if fuses_epochs else {"accumulate_grad_batches": 1})
    plan.fit_stack(module, stack_data, [regularization, history, BestWeights(history)])
    assert module.automatic_optimization is not fuses_epochs
    assert module.global_step == 8

    # Batching the row indices with the fit's seeds reproduces its batch order.
    epoch_seeds = iter([derive_seed(0, "order", epoch) for epoch in range(2)])
    all_indices = torch.arange(len(x))
    loader = ShuffledBatches(
        all_indices,
        all_indices,
        [train_indices] * member_count,
        64,
        epoch_seed=lambda: next(epoch_seeds),
    )
    batches = [*loader, *loader]
    normalized_weights = torch.tensor(row_weights / row_weights[train_indices].mean())
    tolerance = 1e-5 if precision == "32-true" else 1e-2
    for member, reference in enumerate(reference_networks):
        batch_indices = [batch.inputs[member] for batch in batches]
        train_reference_network(reference, x, y, normalized_weights, batch_indices)
        torch.testing.assert_close(
            networks[member].state_dict(), reference.state_dict(), atol=tolerance, rtol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device_type", "is_convolutional", "step_count", "compile_setting", "expected"),
    [
        ("cuda", True, 80_000, "auto", True),
        ("cuda", True, 400, "auto", False),
        ("cuda", False, 80_000, "auto", False),
        ("cpu", True, 80_000, "auto", False),
        ("cuda", True, 80_000, "false", False),
        ("cpu", False, 1, "true", True),
    ],
)
def test_precision_policy_auto_compiles_only_long_convolutional_gpu_fits(
    device_type, is_convolutional, step_count, compile_setting, expected
):
    config = compose_run_config([f"trainer.compile={compile_setting}", "trainer.precision=32-true"])
    if is_convolutional:
        network = WideResNet([1, 8, 8], 2, Activations(), 10, 1)
    else:
        network = MLP([1, 8, 8], 2, Activations(), [4])
    policy = PrecisionPolicy.from_config(
        config.trainer,
        torch.device(device_type),
        network,
        member_count=1,
        batch_size=8,
        step_count=step_count,
        is_regression=False,
    )
    assert policy.is_compiled is expected


WIDE_RESNET_OVERRIDES = [
    "model=wide_resnet",
    "model.depth=10",
    "model.width=1",
    "dataset.keep=0.3",
    "analysis=none",
    "activation=relu",
    "trainer.max_epochs=2",
]


@pytest.fixture(scope="module")
def eager_losses(train):
    return train(*WIDE_RESNET_OVERRIDES).history.train_loss.tolist()


@pytest.mark.parametrize("compiler_fails", [False, True])
def test_compiled_fit_matches_eager_fit_even_if_the_compiler_fails(
    compiler_fails, eager_losses, train, monkeypatch
):
    graphs = []

    def compile_graph(graph, _example_inputs):
        graphs.append(graph)
        if compiler_fails:
            raise RuntimeError("no C compiler")
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compile_graph))
    run = train(*WIDE_RESNET_OVERRIDES, "trainer.compile=true")
    assert run.history.train_loss.tolist() == pytest.approx(eager_losses)
    assert graphs
    if not compiler_fails:
        assert len(graphs) == 1
