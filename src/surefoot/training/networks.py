"""The LightningModule of each standard network, which the `model` config group names."""

from surefoot.models.mlp import MLP
from surefoot.models.vgg import VGG
from surefoot.models.wide_resnet import WideResNet
from surefoot.training.module import StackModule


class MLPModule(StackModule):
    """`model=mlp`: a multilayer perceptron."""

    network = MLP


class TransferModule(StackModule):
    """`model=transfer`: a multilayer perceptron on the cached features of a frozen backbone."""

    network = MLP


class VGGModule(StackModule):
    """`model=vgg`: a VGG-style convolutional network."""

    network = VGG


class WideResNetModule(StackModule):
    """`model=wide_resnet`: a wide residual network."""

    network = WideResNet
