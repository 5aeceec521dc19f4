"""The pydantic schema of the config: each key's type and range. The defaults are in `conf/`.

A member is one network of an ensemble, and a stage is a group of members that share an architecture
and train together. A row's cluster path is its cluster in each layer of a network. A path is good
if predictions on it are reliable, and otherwise bad (Tao 2019).
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
)

Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    """The base class of every config section: immutable, and with no unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def replace_fields(self, **values: Any) -> Self:
        """Copy the section with new values, without validating them.

        Args:
            **values: The new values, by field name.

        Returns:
            The copy.
        """
        return self.model_copy(update=values)


class ComponentConfig(Section):
    """A section that names a class, so that a new class needs no schema.

    All keys except `_target_` and `_reserved_keys` are arguments of the class's constructor.

    Attributes:
        class_path: The import path of the class. Its config key is `_target_`.
    """

    model_config = ConfigDict(extra="allow")
    _reserved_keys: ClassVar[set[str]] = set()

    class_path: str = Field(alias="_target_")

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor's keyword arguments, without those that are not set."""
        return self.model_dump(exclude={"class_path", *self._reserved_keys}, exclude_unset=True)


class MethodConfig(ComponentConfig):
    """A choice of the `head`, `uncertainty` or `ood` config group.

    Attributes:
        name: The choice's name in results.
    """

    _reserved_keys = {"name"}

    name: str | None = None


class DatasetConfig(ComponentConfig):
    """The `dataset` section. The keys from `path` on apply to a user's table or image files.

    Attributes:
        name: The data set's name in results.
        kind: The input type. None infers it from the data.
        task: The prediction task. None infers it from the targets.
        validation: The fraction of the non-test rows in the validation split.
        calibration: The fraction of the non-test rows in the calibration split.
        test: The fraction of all rows in the test split, unless that is predefined.
        keep: The subsampling fraction: the fraction of the rows to use.
        split_seed: The seed of the split.
        folds: For a regression, the number of folds to validate and calibrate on. 0 uses held-out
            splits, and None uses folds for a small data set.
        path: The table file, or the directory of images.
        test_path: A separate file or directory of test rows.
        target: The column to predict.
        id: The column of row ids to store in the model. For images, "path" stores file paths.
        group: Rows with equal values in this column stay in one split.
        time: The column for a split by time.
        weight: The column of sample weights.
        ignore: The columns that are not features.
        numbers: The columns to parse as numbers.
        dates: The columns to parse as dates.
        categories: The columns to parse as categories.
        text: The columns to parse as free text.
        na_values: Additional missing-value markers.
        keep_outliers: Whether to keep extreme targets and suspected missing-value sentinels.
        sheet: The worksheet of a spreadsheet. None detects it.
        decimal: The decimal separator. None detects it.
        day_first: Whether the day precedes the month in dates. None detects it.
        image_size: The side length in pixels to which images are resized.
        memory: Images stream from disk if their decoded pixels exceed this many megabytes.
        workers: The number of decoding threads for streaming.
    """

    _reserved_keys = {"name", "kind"}

    name: str
    kind: Literal["images", "table", "tensors"] | None
    task: Literal["classification", "regression"] | None
    validation: Fraction
    calibration: Fraction
    test: Fraction = 0.2
    keep: Rate
    split_seed: Seed
    folds: NonNegativeInt | None = 0
    path: AbsolutePath | None = None
    test_path: AbsolutePath | None = None
    target: str | None = None
    id: str | None = None
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    ignore: list[str] = []
    numbers: list[str] = []
    dates: list[str] = []
    categories: list[str] = []
    text: list[str] = []
    na_values: list[str] = []
    keep_outliers: bool = False
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    image_size: Annotated[int, Field(ge=8, le=1024)] | None = None
    memory: NonNegativeFloat | None = None
    workers: NonNegativeInt | None = None


class Recipe(Section):
    """The `model.recipe` section: the training hyperparameters.

    Attributes:
        epochs: The number of epochs, unless training stops early.
        min_steps: Epochs are added to reach this many optimizer steps.
        batch_size: The rows per step and member. "auto" depends on the row count.
        epoch_steps: The steps per epoch. None is one pass, and "auto" depends on the row count.
        patience: Stop early after this many epochs without improvement. None never does.
        warm_up_steps: The number of steps over which the learning rate rises to its peak.
        optimizer: The optimization algorithm.
        learning_rate: The peak learning rate.
        backbone_rate: A fine-tuned backbone's learning rate, as a fraction of `learning_rate`.
            "auto" depends on whether the backbone has BatchNorm layers.
        weight_decay: The optimizer's weight decay.
        label_smoothing: The label smoothing of the cross-entropy loss.
        schedule: The learning rate schedule.
        checkpoint: Keep the epoch with the lowest validation error or loss, or the last epoch.
        augment: The image augmentations, in order.
    """

    epochs: PositiveInt
    min_steps: NonNegativeInt
    batch_size: PositiveInt | Literal["auto"]
    epoch_steps: PositiveInt | Literal["auto"] | None = None
    patience: PositiveInt | None = None
    warm_up_steps: NonNegativeInt = 0
    optimizer: Literal["sgd", "nesterov", "adam"]
    learning_rate: PositiveFloat
    backbone_rate: Rate | Literal["auto"] = "auto"
    weight_decay: NonNegativeFloat
    label_smoothing: Fraction
    schedule: Literal["constant", "linear", "cosine"]
    checkpoint: Literal["error", "loss", "last"]
    augment: list[Literal["crop", "flip", "autoaugment", "cutout"]] = []


class BackboneConfig(Section):
    """The `model.backbone` section: a pretrained image model.

    Attributes:
        name: The model's name in timm.
        image_size: The side length of its input, in pixels.
        features: Whether to use its pooled output or its last feature map.
        positions: Resize position embeddings as timm does, or as DINOv2's published code does.
        int8: Whether to use dynamic 8-bit quantization, on x86 CPUs.
        merge: The fraction of tokens that each block in the second half merges (token merging).
        weights: A local weights file. None downloads the pretrained weights.
    """

    name: str
    image_size: Annotated[int, Field(ge=8, le=1024)]
    features: Literal["pooled", "last_map"] = "pooled"
    positions: Literal["timm", "published"] = "timm"
    int8: bool = False
    merge: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    weights: AbsolutePath | None


class ModelConfig(ComponentConfig):
    """The `model` section.

    Attributes:
        name: The model's name in results.
        convolutional: Whether the trained network's input is an image tensor.
        scaling: The input normalization. "unit" divides by the maximum absolute value, "centred"
            also subtracts the mean, and "standard" standardizes. None selects it from the data.
        input_noise: Whether the activation noise is applied to the inputs too.
        backbone: The pretrained image model, if any.
        folds: Train `ensemble.members` members on each of this many folds, and average them all
            (bagging). None disables bagging.
        recipe: The training hyperparameters.
    """

    _reserved_keys = {
        "name",
        "convolutional",
        "scaling",
        "input_noise",
        "backbone",
        "folds",
        "recipe",
    }

    name: str
    convolutional: bool = False
    scaling: Literal["none", "unit", "centred", "standard"] | None
    input_noise: bool
    backbone: BackboneConfig | None = None
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    recipe: Recipe


class BuiltInModelConfig(ModelConfig):
    """A built-in model's section. A user's class may give these keys other types.

    Attributes:
        hidden: The width of each hidden layer.
        depth: The depth of a Wide-ResNet.
        width: The width parameter of a convolutional network.
    """

    hidden: Annotated[list[PositiveInt], Field(min_length=1)] | None = None
    depth: PositiveInt | None = None
    width: PositiveInt | None = None


def _get_model_tag(model: Any) -> str:
    """Select the schema of a model section by its `_target_`."""
    class_path = None
    if isinstance(model, dict):
        class_path = model.get("_target_")
    elif isinstance(model, ComponentConfig):
        class_path = model.class_path
    return "<built in>" if str(class_path).startswith("surefoot.") else "<custom>"


AnyModelConfig = Annotated[
    Annotated[BuiltInModelConfig, Tag("<built in>")] | Annotated[ModelConfig, Tag("<custom>")],
    Discriminator(_get_model_tag),
]


class ActivationConfig(Section):
    """The `activation` section: the activation function and its multiplicative noise.

    Attributes:
        name: The choice's name in results.
        base: The activation function.
        distribution: The noise distribution, or None for no noise. "auto" is resolved before
            training: to None if a regularizer adds noise, and otherwise to "uniform".
        per_channel: Whether all positions of a feature map share one noise sample.
        layers: Name patterns of the modules that get noise, for custom and fine-tuned models.
        required: Whether to reject such a model if no noise can be added to it.
    """

    name: str
    base: Literal["relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh"]
    distribution: Literal["auto", "uniform", "gaussian", "bernoulli"] | None
    per_channel: bool
    layers: list[str] = []
    required: bool = False


class RegularizerConfig(ComponentConfig):
    """One entry of the `regularizer` section.

    Attributes:
        keep_prob: For dropout, the probability of keeping a hidden unit.
        input_keep_prob: For dropout, the probability of keeping an input.
        strength: The coefficient of a penalty or of weight decay.
        layers: Whether to regularize all layers, or only the hidden ones.
        limit: For max-norm, the maximum norm of a unit's incoming weights.
    """

    keep_prob: Rate | None = None
    input_keep_prob: Rate | None = None
    strength: NonNegativeFloat | None = None
    layers: Literal["all", "hidden"] | None = None
    limit: PositiveFloat | None = None


class AnalysisConfig(Section):
    """The `analysis` section: cluster paths through the layers (Tao 2019).

    Attributes:
        name: Whether to analyze cluster paths.
        clusters: The k of k-means, for all layers or for each. None uses the elbow method.
        target_accuracy: The accuracy required of good paths. None derives it from the model's
            accuracy.
    """

    name: Literal["paths", "none"]
    clusters: PositiveInt | list[PositiveInt] | None = None
    target_accuracy: Rate | None = None


class EnsembleConfig(Section):
    """The `ensemble` section. The keys from `partition` on apply to voting ensembles.

    A voting ensemble (Tao 2019) is a cascade of stages. Each stage decides the rows on which its
    members agree, and passes the other rows to the next.

    Attributes:
        name: "none" is one network, and "average" the mean of `members`. The others vote:
            "original" trains the first stage, "oversampled" adds stages to the run in `source`,
            "cascade" trains all stages, and "large" also trains two of `large_model`.
        members: The number of members to average, per fold if `model.folds` is set.
        early_exit: Whether to skip the remaining members once a row's prediction is decisive.
        partition: Whether folds hold out contiguous blocks, every k-th row, or both.
        folds: The number of folds for each partition method.
        depth: The number of oversampling rounds. Each adds a stage.
        oversample: Duplicate the rows on bad cluster paths, or as many random rows as a control.
        source: The directory of an earlier run, whose finished stages are reused.
        second_model: The architecture of the later stages. None reuses `model`.
        large_model: The architecture of the two models to which `ensemble=large` routes rows.
    """

    name: Literal["none", "average", "original", "oversampled", "cascade", "large"]
    members: Annotated[int, Field(ge=1, le=1000)] = 1
    early_exit: bool = False
    partition: Literal["block", "stride", "both"] = "block"
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    depth: Annotated[int, Field(ge=1, le=10)] = 1
    oversample: Literal["bad", "random"] = "bad"
    source: AbsolutePath | None = None
    second_model: AnyModelConfig | None = None
    large_model: AnyModelConfig | None = None

    @property
    def is_voting(self) -> bool:
        """Whether the members train on folds and vote by cluster paths (Tao 2019)."""
        return self.name not in ("none", "average")


class TrainerConfig(Section):
    """The `trainer` section. Any other key is an argument of Lightning's Trainer.

    Attributes:
        accelerator: The device type.
        devices: The number of GPUs, or of CPU processes.
        precision: A Lightning precision. "auto" uses bfloat16 where that is faster.
        compile: Whether to use `torch.compile`. "auto" does for long CNN training on a GPU.
        max_epochs: The number of epochs. None uses `model.recipe`.
        watch_test: Whether to record the test error after each epoch. It is only logged.
    """

    model_config = ConfigDict(extra="allow")

    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    devices: PositiveInt
    precision: str
    compile: Literal["auto", True, False] = False
    max_epochs: NonNegativeInt | None
    watch_test: bool


class LoggerConfig(Section):
    """The `logger` section. The keys from `project` on apply to Weights & Biases.

    Attributes:
        name: The experiment tracker.
        project: The project's name.
        entity: The user or team.
        group: The run group. In a sweep, None uses the name of the sweep's directory.
        log_model: Whether to upload the saved model. None uploads it only for a built-in public
            data set.
        log_rows: Whether to upload predictions and figures that show individual rows. None uploads
            them only for a built-in public data set.
    """

    name: Literal["csv", "tensorboard", "wandb", "wandb_offline"]
    project: str = "surefoot"
    entity: str | None = None
    group: str | None = None
    log_model: bool | None = None
    log_rows: bool | None = None


def _parse_costs(costs: Any) -> Any:
    """Convert `costs` to a dict with string keys.

    Hydra's grammar cannot parse labels such as `>50K`, so `{label:cost,...}` may be a string.
    """
    if isinstance(costs, str):
        pairs = re.findall(r"\s*(.+?)\s*:\s*([^:,]+)(?:,|$)", costs.strip().strip("{}"))
        if pairs or costs.strip() == "{}":
            return {label.strip("'\""): cost for label, cost in pairs}
    if isinstance(costs, Mapping):
        return {str(label): cost for label, cost in costs.items()}
    return costs


class GuaranteeConfig(Section):
    """The top-level keys that set the statistical guarantees and the abstention rule.

    Attributes:
        risk: The maximum error rate among accepted predictions (those on which the model does not
            abstain), to certify with 95% confidence.
        coverage: The target coverage of prediction intervals and class-conditional prediction sets.
        min_confidence: For a classification, always abstain below this confidence.
        max_width: For a regression, abstain if the prediction interval is wider than this.
        costs: The misclassification cost by true class. Other classes cost 1.
    """

    risk: Probability
    coverage: Probability
    min_confidence: Fraction
    max_width: PositiveFloat | None
    costs: Annotated[dict[str, PositiveFloat] | None, BeforeValidator(_parse_costs)] = None


class Settings(GuaranteeConfig):
    """All keys that affect training and calibration.

    Attributes:
        seed: The seed of the initial weights, the row order and the noise.
        dataset: The data set and its splits.
        model: The architecture and its training hyperparameters.
        head: The output layer's loss and decoding. None uses the model's default for the task.
        activation: The activation function and its noise.
        regularizer: The regularizers, by name.
        uncertainty: The uncertainty estimator.
        ood: The out-of-distribution score.
        analysis: The cluster path analysis.
        ensemble: The ensemble method.
        trainer: The arguments of Lightning's Trainer.
    """

    seed: Seed
    dataset: DatasetConfig
    model: AnyModelConfig
    head: MethodConfig | None = None
    activation: ActivationConfig
    regularizer: dict[str, RegularizerConfig]
    uncertainty: MethodConfig
    ood: MethodConfig
    analysis: AnalysisConfig
    ensemble: EnsembleConfig
    trainer: TrainerConfig

    @property
    def models(self) -> list[ModelConfig]:
        """Every architecture that these settings may train."""
        models = (self.model, self.ensemble.second_model, self.ensemble.large_model)
        return [model for model in models if model]

    @property
    def is_bagged(self) -> bool:
        """Whether `model.folds` applies. A voting ensemble uses `ensemble.folds` instead."""
        return bool(self.model.folds) and not self.ensemble.is_voting

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that were set, with JSON-compatible values."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


def _name_callbacks(callbacks: Any) -> Any:
    """Convert one callback, or a list of them, to a dict with generated names."""
    if isinstance(callbacks, dict) and "_target_" in callbacks:
        callbacks = [callbacks]
    if isinstance(callbacks, list):
        return {f"callback{index}": callback for index, callback in enumerate(callbacks)}
    return callbacks


class ShiftConfig(Section):
    """The `shift` section: the evaluation under distribution shift.

    Attributes:
        name: The source of the shifted rows: corrupted test rows, another ("foreign") data set, or
            classes that are excluded from training.
        rows: The maximum number of rows for each distribution shift.
        dataset: For `shift=foreign`, a choice of the `dataset` config group.
        dataset_config: That choice's composed section. It is stored because a resumed run has no
            Hydra search path.
        path: For `shift=foreign`, a table file or an image directory instead of `dataset`.
        classes: For `shift=held_out_classes`, the classes to exclude. None is the last fifth.
    """

    name: Literal["none", "corruptions", "foreign", "held_out_classes"]
    rows: PositiveInt = 1000
    dataset: str | None = None
    dataset_config: DatasetConfig | None = None
    path: AbsolutePath | None = None
    classes: list[str | bool] | None = None


class RunConfig(Settings):
    """The config of a command-line run: its training settings, outputs and evaluation.

    Attributes:
        data_dir: The directory for downloaded data sets.
        run_dir: The output directory.
        callbacks: Lightning callbacks, by name.
        logger: The experiment tracker.
        shift: The evaluation under distribution shift.
        objective: The validation metric that selects a sweep's best config. None is accuracy
            or RMSE.
        metric: The metric of a sweep's significance tests. None is `objective`.
    """

    data_dir: AbsolutePath
    run_dir: AbsolutePath
    callbacks: Annotated[dict[str, ComponentConfig], BeforeValidator(_name_callbacks)]
    logger: LoggerConfig
    shift: ShiftConfig
    objective: str | None = None
    metric: str | None = None
