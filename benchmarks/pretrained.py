"""The default uncertainty estimate on other libraries' models, against Monte Carlo sampling.

    python -m benchmarks.pretrained NAME [TEXTS.csv]

NAME is a key of `CASE_BUILDERS`. "distilbert" requires the transformers package, and a file with
the columns `message` and `label`. The pretrained models were trained without noise. For the
classifiers, it also fits cluster paths, calibrates, and prints the accuracy and acceptance rate.
"""

import sys
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import timm
import torch
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from surefoot import ClusterPaths, add_noise, calibrate, predict_with_uncertainty, remove_noise
from surefoot.data.cifar10 import CIFAR10
from surefoot.experiment.compose import compose_run_config

COMPARISON_ROWS = 16
SAMPLE_COUNT = 300
ROW_COUNT = 1200
TRAIN = slice(0, 300)
VALIDATION = slice(300, 600)
CALIBRATION = slice(600, 900)
TEST = slice(900, 1200)
SPLITS = (TRAIN, VALIDATION, CALIBRATION, TEST)
SEGMENTATION_TRAINING_ROWS = 800
SEGMENTATION_STEPS = 150
SEGMENTATION_BATCH_SIZE = 8


@dataclass(frozen=True)
class Case:
    """A model and its data."""

    model: nn.Module
    comparison_batch: Any
    loaders: list[DataLoader] | None = None  # For each of `SPLITS`. None skips calibration.
    test_targets: torch.Tensor | None = None


def load_cifar(row_count: int, image_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the first rows of CIFAR-10, resized and normalized, and their labels."""
    examples = CIFAR10(compose_run_config([]).data_dir).prepare_and_setup().read()
    images = functional.interpolate(examples.inputs[:row_count] / 255, image_size, mode="bilinear")
    return (images - 0.45) / 0.225, torch.as_tensor(examples.targets[:row_count]).long()


@torch.no_grad()
def fit_linear_head(head: nn.Linear, features: torch.Tensor, labels: torch.Tensor) -> None:
    """Set the parameters of `head` by logistic regression."""
    regression = LogisticRegression(max_iter=500).fit(features, labels)
    head.weight.copy_(torch.tensor(regression.coef_))
    head.bias.copy_(torch.tensor(regression.intercept_))


def build_timm_case(name: str, image_size: int, **options) -> Case:
    """A pretrained timm model with a linear head for CIFAR-10."""
    model = timm.create_model(name, pretrained=True, num_classes=10, **options).eval()
    x, y = load_cifar(ROW_COUNT, image_size)
    with torch.no_grad():
        features = model.forward_head(model.forward_features(x[TRAIN]), pre_logits=True)
    fit_linear_head(model.get_classifier(), features, y[TRAIN])
    loaders = [DataLoader(TensorDataset(x[split], y[split]), batch_size=50) for split in SPLITS]
    return Case(model, x[-COMPARISON_ROWS:], loaders, y[TEST])


def tile_images(images: torch.Tensor) -> torch.Tensor:
    """Arrange (4n, channels, h, w) images in 2 × 2 mosaics: (n, channels, 2h, 2w)."""
    grids = images.unflatten(0, (-1, 2, 2))  # (n, 2, 2, channels, h, w)
    grids = grids.permute(0, 3, 1, 4, 2, 5)  # (n, channels, 2, h, 2, w)
    return grids.flatten(4).flatten(2, 3)


def build_lraspp_case() -> Case:
    """A segmentation model, briefly trained with noise to label the pixels of CIFAR-10 mosaics."""
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    images, labels = load_cifar(4 * (SEGMENTATION_TRAINING_ROWS + COMPARISON_ROWS), 32)
    pixel_labels = labels.view(-1, 1, 1, 1).expand(-1, 1, 32, 32)
    x = tile_images(images)
    y = tile_images(pixel_labels)[:, 0]

    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=10)
    add_noise(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    shape = (SEGMENTATION_STEPS, SEGMENTATION_BATCH_SIZE)
    for indices in torch.randint(SEGMENTATION_TRAINING_ROWS, shape):
        optimizer.zero_grad()
        functional.cross_entropy(model(x[indices])["out"], y[indices]).backward()
        optimizer.step()
    torch.optim.swa_utils.update_bn(x[:SEGMENTATION_TRAINING_ROWS].split(100), model)
    remove_noise(model)
    return Case(model.eval(), x[-COMPARISON_ROWS:])


def build_distilbert_case(file: str) -> Case:
    """DistilBERT with a one-logit head for two classes. Each batch has its own padded length."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name, use_kernels=False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    table = pd.read_csv(file)
    codes, _ = pd.factorize(table["label"])
    rows = list(zip(table["message"], codes.tolist(), strict=True))[:ROW_COUNT]
    labels = torch.tensor([label for _, label in rows])

    def collate_batch(pairs):
        texts = [text for text, _ in pairs]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
        batch["labels"] = torch.tensor([label for _, label in pairs])
        return batch

    loaders = [DataLoader(rows[split], batch_size=10, collate_fn=collate_batch) for split in SPLITS]
    model.classifier = nn.Identity()  # So that `logits` contains the features.
    with torch.no_grad():
        features = torch.cat(
            [model(batch["input_ids"], batch["attention_mask"]).logits for batch in loaders[0]]
        )
    model.classifier = nn.Linear(features.shape[1], 1)
    fit_linear_head(model.classifier, features, labels[TRAIN])
    return Case(model.eval(), collate_batch(rows[-COMPARISON_ROWS // 2 :]), loaders, labels[TEST])


CASE_BUILDERS = {
    "vit": partial(build_timm_case, "vit_small_patch14_dinov2.lvd142m", 56, img_size=56),
    "resnet": partial(build_timm_case, "resnet18.a1_in1k", 64),
    "convnext": partial(build_timm_case, "convnext_atto.d2_in1k", 64),
    "lraspp": build_lraspp_case,
    "distilbert": build_distilbert_case,
}


def print_uncertainty_errors(case: Case) -> None:
    """Compare the standard deviations of the default and the linear method with sampling."""
    estimate = partial(
        predict_with_uncertainty, case.model, case.comparison_batch, task="classification"
    )
    reference_std = estimate("implicit", SAMPLE_COUNT).std
    for method in (None, "linear"):
        label = method or "default"
        start = time.process_time()
        try:
            std = estimate(method).std
        except ValueError as error:
            print(f"  {label}: {error}")
            continue
        seconds = time.process_time() - start
        median_error = (std / reference_std - 1).abs().median()
        correlation = spearmanr(std.flatten(), reference_std.flatten()).statistic
        print(
            f"  {label}: {seconds:.1f} CPU s, median error {median_error:.0%}, "
            f"rank correlation {correlation:.2f}"
        )


def print_selective_accuracy(case: Case) -> None:
    train, validation, calibration, test = case.loaders
    paths = ClusterPaths(case.model).fit(train, validation)
    table = calibrate(case.model, validation, calibration, paths=paths).predict(test)
    is_correct = table["prediction"] == case.test_targets.numpy()
    is_accepted = table["accepted"]
    print(
        f"  {len(paths.layers)} layers clustered; accuracy {is_correct.mean():.1%}; "
        f"{is_accepted.mean():.0%} accepted, with accuracy {is_correct[is_accepted].mean():.1%}"
    )


def main(name: str, *arguments: str) -> None:
    torch.manual_seed(0)
    case = CASE_BUILDERS[name](*arguments)
    noise_layers = add_noise(case.model)
    print(f"{name}: {len(noise_layers)} noise layers")
    print_uncertainty_errors(case)
    if case.loaders:
        print_selective_accuracy(case)


if __name__ == "__main__":
    main(*sys.argv[1:])
