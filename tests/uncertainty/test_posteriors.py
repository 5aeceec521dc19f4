"""Laplace and SWAG, compared with naive implementations of their papers."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from surefoot.errors import SurefootError
from surefoot.nn.heads import create_default_head
from surefoot.task import Task
from surefoot.uncertainty import SWAG, Laplace

ROW_COUNT = 60
TARGET_MEAN = 10.0
TARGET_STD = 2.0


def build_problem(is_classification, *extra_layers):
    """Return a network, its head, inputs and encoded targets."""
    output_count = 3 if is_classification else 1
    x = torch.randn(ROW_COUNT, 4)
    network = nn.Sequential(nn.Linear(4, 5), *extra_layers, nn.Tanh(), nn.Linear(5, output_count))
    if is_classification:
        task = Task([0, 1, 2])
        y = torch.randint(3, [ROW_COUNT])
    else:
        task = Task((), TARGET_MEAN, TARGET_STD)
        y = torch.randn(ROW_COUNT)
    return network.eval(), create_default_head(task), x, y


@pytest.mark.parametrize("is_classification", [True, False])
@torch.no_grad()
def test_laplace_matches_dense_implementation(is_classification):
    network, head, x, y = build_problem(is_classification)
    estimator = Laplace()
    estimator.fit(network, head, x, y)

    features = network[:-1](x).double()
    raw_outputs = network(x).double()
    if is_classification:
        output_hessian = sum(torch.diag(p) - p.outer(p) for p in raw_outputs.softmax(1))
    else:
        output_hessian = len(x) / (raw_outputs[:, 0] - y).square().mean().reshape(1, 1)
    weight_curvature = torch.kron(output_hessian, features.T @ features / len(x))
    curvature = torch.block_diag(weight_curvature, output_hessian)
    identity = torch.eye(len(curvature))
    weights = parameters_to_vector(network[-1].parameters())

    def compute_log_evidence(precision):
        """Return twice the log marginal likelihood, up to a constant."""
        log_determinant = torch.logdet(curvature + precision * identity)
        penalty = precision * weights.square().sum()
        return len(weights) * math.log(precision) - log_determinant - penalty

    precision = estimator.prior_precision
    assert compute_log_evidence(precision) > compute_log_evidence(precision * 1.05)
    assert compute_log_evidence(precision) > compute_log_evidence(precision / 1.05)

    covariance = torch.linalg.inv(curvature + precision * identity)
    bias_jacobian = torch.eye(raw_outputs.shape[1])
    jacobians = [
        torch.cat([torch.kron(bias_jacobian, row[None]), bias_jacobian], 1) for row in features
    ]
    variances = torch.stack([(jacobian @ covariance @ jacobian.T).diag() for jacobian in jacobians])
    outputs, std = estimator.predict(network, head, x, head.decode(raw_outputs))
    if is_classification:
        expected = (raw_outputs / (1 + math.pi / 8 * variances).sqrt()).log_softmax(1)
        assert torch.allclose(outputs, expected, atol=1e-5)
    else:
        assert torch.allclose(std, TARGET_STD * variances[:, 0].sqrt(), atol=1e-5)


def test_laplace_rejects_network_without_final_linear_layer():
    with pytest.raises(SurefootError, match=r"ends in an nn\.Linear"):
        Laplace().check(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.randn(2, 4))


def sample_swag_naively(network, x, y, loss_function):
    """Run Algorithm 1 of Maddox et al. (2019), and return the outputs of 4 weight samples."""
    snapshot_count = 3
    model = copy.deepcopy(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    mean = 0
    second_moment = 0
    deviations = []
    for i in range(snapshot_count):
        for indices in torch.randint(ROW_COUNT, (4, 8)):  # 4 steps of 8 rows.
            optimizer.zero_grad()
            loss_function(model(x[indices]).squeeze(1), y[indices]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        weights = parameters_to_vector(model.parameters()).detach().double()
        mean = (i * mean + weights) / (i + 1)
        second_moment = (i * second_moment + weights**2) / (i + 1)
        deviations.append(weights - mean)

    std = (second_moment - mean**2).clamp(min=0).sqrt()
    low_rank_factor = torch.stack(deviations, 1) / math.sqrt(2 * (snapshot_count - 1))
    samples = []
    for _ in range(4):
        diagonal_term = std * torch.randn(len(mean)) / math.sqrt(2)
        low_rank_term = low_rank_factor @ torch.randn(snapshot_count).double()
        vector_to_parameters((mean + diagonal_term + low_rank_term).float(), model.parameters())
        samples.append(model(x).detach().double())
    return torch.stack(samples)


@pytest.mark.slow
@pytest.mark.parametrize("is_classification", [True, False])
def test_swag_matches_naive_implementation(is_classification):
    network, head, x, y = build_problem(is_classification)
    initial_weights = parameters_to_vector(network.parameters()).detach().clone()
    torch.manual_seed(1)
    estimator = SWAG(samples=4, snapshots=3, steps=12, batch_size=8, learning_rate=0.1)
    estimator.fit(network, head, x, y)
    with torch.no_grad():
        outputs, std = estimator.predict(network, head, x, None)
    assert torch.equal(parameters_to_vector(network.parameters()), initial_weights)

    torch.manual_seed(1)
    loss_function = functional.cross_entropy if is_classification else functional.mse_loss
    samples = sample_swag_naively(network, x, y, loss_function)
    if is_classification:
        assert torch.allclose(outputs.exp(), samples.softmax(2).mean(0), atol=1e-3)
    else:
        assert torch.allclose(outputs, TARGET_MEAN + TARGET_STD * samples.mean(0), atol=5e-3)
        assert torch.allclose(std, TARGET_STD * samples.std(0)[:, 0], atol=5e-3)
        assert std.mean() > 0.05


@pytest.mark.slow
def test_swag_estimates_batch_norm_statistics_for_each_sample():
    network, head, x, y = build_problem(True, nn.BatchNorm1d(5))
    estimator = SWAG(samples=2, snapshots=2, steps=4, batch_size=30, learning_rate=0.1)
    estimator.fit(network, head, x + 5, y)
    first_mean, second_mean = (
        buffers["1.running_mean"] for buffers in estimator.batch_norm_buffers
    )
    assert first_mean.abs().max() > 1
    assert not torch.equal(first_mean, second_mean)
    assert not network[1].running_mean.any()
