"""The Kronecker-factored last-layer Laplace approximation (Daxberger et al. 2021)."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, override

import torch
from torch import Tensor, nn

from surefoot.errors import SurefootError
from surefoot.hardware import apply_onednn_linear, use_onednn_layers
from surefoot.introspection.probing import cast_model_input, split_into_batches
from surefoot.introspection.replica import replicate
from surefoot.nn.heads import Head
from surefoot.uncertainty.spreads import Spread

MARGINAL_LIKELIHOOD_ITERATIONS = 100
MIN_PRIOR_PRECISION = 1e-8
EPSILON = 1e-12


class Laplace(Spread):
    """A Gaussian posterior over the last linear layer, whose precision is the loss's curvature.

    Args:
        prior_precision: The precision of the isotropic Gaussian prior on the weights. By default,
            the value that maximizes the marginal likelihood of the training rows.

    Raises:
        SurefootError: If `prior_precision` is not positive.
    """

    def __init__(self, prior_precision: float | None = None) -> None:
        if not (prior_precision is None or prior_precision > 0):
            raise SurefootError(
                f"uncertainty.prior_precision={prior_precision}: it must be above 0."
            )
        self.prior_precision = prior_precision

    @override
    def check(self, network: nn.Module, inputs: Tensor) -> None:
        """Reject a network that does not end in a linear layer."""
        _find_output_layer(network, inputs)

    @override
    @torch.no_grad()
    def fit(self, network: nn.Module, head: Head, inputs: Tensor, targets: Tensor) -> None:
        self.layer_name = _find_output_layer(network, inputs)
        layer = network.get_submodule(self.layer_name)
        feature_scatter: Any = 0  # [units, units]
        output_batches = []
        for features, outputs in _iter_layer_activations(network, self.layer_name, inputs):
            feature_scatter += apply_onednn_linear(features.T, features.T).double()
            output_batches.append(outputs.double())
        outputs = torch.cat(output_batches)
        output_hessian = _compute_output_hessian(head, outputs, targets)

        # The eigenvalues of a Kronecker product are the products of its factors' eigenvalues.
        feature_eigenvalues, feature_basis = torch.linalg.eigh(feature_scatter / len(outputs))
        output_eigenvalues, output_basis = torch.linalg.eigh(output_hessian)
        if layer.bias is not None:
            # The bias has a separate block: that of a feature that is always 1.
            feature_eigenvalues = torch.cat([feature_eigenvalues, feature_eigenvalues.new_ones(1)])
        curvature = feature_eigenvalues.clamp(min=0).outer(output_eigenvalues.clamp(min=0))
        if self.prior_precision is None:
            output_count = len(output_hessian)
            weights = [parameter[:output_count].flatten() for parameter in layer.parameters()]
            self.prior_precision = _optimize_prior_precision(curvature, torch.cat(weights))

        # [units (+ 1), outputs]: the output variance per squared projection of the features on
        # each eigenvector. If the layer has a bias, the last row is the variance that it adds.
        variances = (1 / (curvature + self.prior_precision)) @ output_basis.T.square()
        unit_count = len(feature_basis)
        self.feature_basis = feature_basis.T.float().contiguous()  # [units, units]
        self.variances = variances[:unit_count].T.float().contiguous()  # [outputs, units]
        self.bias_variances = variances[unit_count:].sum(0).float()  # [outputs]

    @override
    def predict(
        self, network: nn.Module, head: Head, inputs: Tensor, outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        output_batches = []
        variance_batches = []
        for features, raw_outputs in _iter_layer_activations(network, self.layer_name, inputs):
            squared_projections = apply_onednn_linear(features, self.feature_basis).square_()
            output_batches.append(raw_outputs)
            variance_batches.append(squared_projections @ self.variances.T + self.bias_variances)
        raw_outputs = torch.cat(output_batches).double()
        variances = torch.cat(variance_batches).double()
        if head.task == "classification":
            # MacKay's probit approximation of the expected softmax.
            scaled_logits = raw_outputs / (1 + math.pi / 8 * variances).sqrt()
            return head.decode(scaled_logits), raw_outputs.new_zeros(len(raw_outputs))
        # Decoding converts one standard deviation to the target's units.
        differences = head.decode(raw_outputs + variances.sqrt()) - head.decode(raw_outputs)
        return outputs, differences[:, 0].abs()


def _compute_output_hessian(head: Head, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the Hessian of the negative log-likelihood in the outputs, summed over the rows."""
    if head.task == "classification":
        probabilities = outputs.softmax(1)
        return torch.diag(probabilities.sum(0)) - probabilities.T @ probabilities
    # The likelihood is Gaussian around the first output, with the training residuals' variance.
    noise_variance = (outputs[:, 0] - targets.to(outputs)).square().mean().clamp(min=EPSILON)
    return (len(outputs) / noise_variance).reshape(1, 1)


def _optimize_prior_precision(curvature: Tensor, weights: Tensor) -> float:
    """Maximize the marginal likelihood by MacKay's (1992) fixed-point iteration."""
    squared_norm = float(weights.square().sum()) + EPSILON
    precision = 1.0
    for _ in range(MARGINAL_LIKELIHOOD_ITERATIONS):
        effective_parameter_count = float((curvature / (curvature + precision)).sum())
        precision = max(effective_parameter_count / squared_norm, MIN_PRIOR_PRECISION)
    return precision


@torch.no_grad()
def _find_output_layer(network: nn.Module, inputs: Tensor) -> str:
    """Return the name of the linear layer whose output, or its log-softmax, is the network's."""
    replica = replicate(network)
    layer_outputs: dict[str, Tensor] = {}

    def record_output(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        layer_outputs[name] = output.clone()

    for name, module in replica.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(partial(record_output, name))
    batch = next(split_into_batches(replica, cast_model_input(replica, inputs[:2])))
    network_output = replica(batch)
    for name, output in reversed(layer_outputs.items()):
        if output.shape != network_output.shape:
            continue
        if torch.equal(output, network_output):
            return name
        if torch.allclose(output.log_softmax(1), network_output, atol=1e-4):
            return name
    raise SurefootError(
        "uncertainty=laplace needs a model that ends in an nn.Linear, with one output per class or "
        "one for the regression target. Choose linear, implicit, explicit or swag."
    )


def _iter_layer_activations(
    network: nn.Module, layer_name: str, inputs: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each batch, yield the input and the output of the named layer's last call."""
    replica = replicate(network)
    calls: list[tuple[Tensor, Tensor]] = []

    def record_call(_module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((arguments[0], output.clone()))

    replica.get_submodule(layer_name).register_forward_hook(record_call)
    for batch in split_into_batches(replica, cast_model_input(replica, inputs)):
        with torch.no_grad(), use_onednn_layers(replica):
            replica(batch)
        features, outputs = calls[-1]
        yield features.float(), outputs
        calls.clear()
