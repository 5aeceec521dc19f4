"""The built-in networks, and the adapter for user-defined models."""

from surefoot.models.finetuned import FineTunedNetwork
from surefoot.models.mlp import MLP
from surefoot.models.tabular import TabularNetwork
from surefoot.models.vgg import VGG
from surefoot.models.wide_resnet import WideResNet

__all__ = ["MLP", "VGG", "FineTunedNetwork", "TabularNetwork", "WideResNet"]
