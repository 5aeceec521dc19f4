"""The stored names of the built-in classes, and the lookup of a class by its stored name.

The string literals in `COMPONENT_SCHEMAS` and `NETWORK_SCHEMAS` are the file format. Classes,
attributes and constructor parameters can be renamed without changing it. A user-defined class is
stored under its Python name and its origin (`module:qualname`), and is looked up among the classes
that are already imported: loading imports nothing.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from surefoot import models, ood
from surefoot.errors import SurefootError
from surefoot.nn import heads
from surefoot.noise import distributions
from surefoot.uncertainty import SWAG, Laplace, spreads

BUILTIN_ORIGIN = "surefoot"
SCRIPT_ORIGIN = "__main__"


@dataclass(frozen=True)
class ComponentSchema:
    """How a head, noise distribution, uncertainty estimator or OOD score is stored.

    Attributes:
        stored_name: The name of `cls` in a file.
        cls: The built-in class.
        attribute_names: Maps each stored key to an attribute name. Subclasses inherit these keys.
    """

    stored_name: str
    cls: type
    attribute_names: Mapping[str, str]


@dataclass(frozen=True)
class NetworkSchema:
    """How a network's constructor call is stored.

    Attributes:
        stored_name: The name of `cls` in a file.
        cls: The built-in class.
        option_keys: The stored key of each constructor parameter after `activations`, in order.
    """

    stored_name: str
    cls: type
    option_keys: tuple[str, ...]


class _AttributeNameRecorder:
    """Returns the name of any attribute that is read from it."""

    def __getattr__(self, name: str) -> str:
        return name


def _define_component[T](
    stored_name: str, cls: type[T], select_attributes: Callable[[T], dict[str, Any]] | None = None
) -> ComponentSchema:
    # `select_attributes` refers to attributes in code and not in strings, so mypy checks them.
    recorder: Any = _AttributeNameRecorder()
    attribute_names = select_attributes(recorder) if select_attributes else {}
    return ComponentSchema(stored_name, cls, attribute_names)


COMPONENT_SCHEMAS = (
    # Heads.
    _define_component("Softmax", heads.Softmax, lambda head: {"outputs": head.outputs}),
    _define_component(
        "SquaredError", heads.SquaredError, lambda head: {"mean": head.mean, "std": head.std}
    ),
    _define_component("Quantiles", heads.Quantiles, lambda head: {"tail": head.tail}),
    # Noise distributions.
    _define_component("Uniform", distributions.Uniform),
    _define_component(
        "Bernoulli", distributions.Bernoulli, lambda noise: {"keep_prob": noise.keep_prob}
    ),
    _define_component("Gaussian", distributions.Gaussian, lambda noise: {"std": noise.std}),
    # Uncertainty estimators.
    _define_component("Linear", spreads.Linear),
    _define_component(
        "Implicit",
        spreads.Implicit,
        lambda estimator: {"samples": estimator.samples, "pools": estimator.noise_pools},
    ),
    _define_component("Explicit", spreads.Explicit),
    _define_component(
        "Laplace",
        Laplace,
        lambda estimator: {
            "prior_precision": estimator.prior_precision,
            "layer": estimator.layer_name,
            "axes": estimator.feature_basis,
            "variances": estimator.variances,
            "bias_variances": estimator.bias_variances,
        },
    ),
    _define_component(
        "SWAG",
        SWAG,
        lambda estimator: {
            "samples": estimator.samples,
            "snapshots": estimator.snapshots,
            "steps": estimator.steps,
            "batch_size": estimator.batch_size,
            "learning_rate": estimator.learning_rate,
            "offsets": estimator.weight_offsets,
            "buffers": estimator.batch_norm_buffers,
        },
    ),
    # OOD scores. The first is abstract, and is listed for the keys that its subclasses inherit.
    _define_component(
        "LayerScore",
        ood.LayerScore,  # type: ignore[type-abstract]
        lambda score: {"layers": score.layers, "axes": score.axes},
    ),
    _define_component("TraceDistance", ood.TraceDistance),
    _define_component(
        "PathDistance",
        ood.PathDistance,
        lambda score: {"softmax": score.applies_softmax, "clusters": score.distance_terms},
    ),
    _define_component(
        "Mahalanobis",
        ood.Mahalanobis,
        lambda score: {
            "normalize": score.normalize,
            "whitening": score.whitening,
            "means": score.whitened_means,
        },
    ),
    _define_component(
        "NearestNeighbours",
        ood.NearestNeighbors,
        lambda score: {"k": score.k, "rows": score.train_features},
    ),
    _define_component("Energy", ood.Energy),
    _define_component("MaxSoftmax", ood.MaxSoftmax),
)

NETWORK_SCHEMAS = (
    NetworkSchema("MLP", models.MLP, ("hidden",)),
    NetworkSchema("TabularNetwork", models.TabularNetwork, ("hidden", "numbers", "slots", "ids")),
    NetworkSchema("VGG", models.VGG, ("width",)),
    NetworkSchema("WideResNet", models.WideResNet, ("depth", "width")),
    NetworkSchema("FineTuned", models.FineTunedNetwork, ("name", "image_size", "noisy")),
)

_BUILTIN_CLASSES = {schema.stored_name: schema.cls for schema in COMPONENT_SCHEMAS} | {
    schema.stored_name: schema.cls for schema in NETWORK_SCHEMAS
}
_STORED_NAMES = {cls: stored_name for stored_name, cls in _BUILTIN_CLASSES.items()}


def get_origin(cls: type) -> str:
    """Return the stored string that distinguishes classes of the same name.

    Args:
        cls: A built-in or user-defined class.
    """
    if cls.__module__.partition(".")[0] == "surefoot":
        return BUILTIN_ORIGIN
    return f"{cls.__module__}:{cls.__qualname__}"


def get_stored_name(cls: type) -> str:
    """Return the name under which a class is stored.

    Args:
        cls: A built-in or user-defined class.

    Raises:
        TypeError: If `cls` is a built-in class without a schema.
    """
    if get_origin(cls) != BUILTIN_ORIGIN:
        return cls.__name__
    if cls not in _STORED_NAMES:
        raise TypeError(f"The built-in class {cls.__name__} has no schema in {__name__}.")
    return _STORED_NAMES[cls]


def find_builtin_class[T](base: type[T], stored_name: str) -> type[T] | None:
    """Return the built-in class with a stored name, or None if there is none.

    Args:
        base: The class that the result must derive from.
        stored_name: The value that `get_stored_name` returned.
    """
    cls = _BUILTIN_CLASSES.get(stored_name)
    return cls if cls is not None and issubclass(cls, base) else None


def find_classes[T](base: type[T], stored_name: str, origin: str) -> list[type[T]]:
    """Find the classes that a stored name can refer to, without importing anything.

    Args:
        base: The class that the results must derive from.
        stored_name: The value that `get_stored_name` returned.
        origin: The value that `get_origin` returned.

    Returns:
        At least one class. The most recently defined comes first, because a notebook redefines a
        class each time that its cell runs.

    Raises:
        SurefootError: If no imported class matches.
    """
    if origin == BUILTIN_ORIGIN:
        builtin_class = find_builtin_class(base, stored_name)
        if builtin_class is None:
            raise SurefootError(
                f"The model needs the built-in {base.__name__} class {stored_name}, which this "
                "version of Surefoot does not have. Upgrade Surefoot."
            )
        return [builtin_class]

    candidates = find_user_classes(base, stored_name)
    matches = [cls for cls in candidates if get_origin(cls) == origin]
    module = origin.partition(":")[0]
    is_script = module == SCRIPT_ORIGIN
    if is_script and not matches:  # A script has another module name when it is imported.
        matches = candidates
    if not matches:
        module_description = "its module" if is_script else module
        import_argument = "MODULE" if is_script else module
        raise SurefootError(
            f"The model needs the {base.__name__} class {stored_name}, which is not imported. "
            f"Import {module_description} before load(), or run surefoot predict with "
            f"--import {import_argument}."
        )
    return matches


def find_user_classes[T](base: type[T], name: str) -> list[type[T]]:
    """Return the imported user-defined classes with a name, the most recently defined first.

    Args:
        base: The class that the results must derive from.
        name: Their `__name__`.
    """
    classes = [cls for cls in _iterate_subclasses(base) if cls.__name__ == name]
    return [cls for cls in reversed(classes) if get_origin(cls) != BUILTIN_ORIGIN]


def _iterate_subclasses[T](base: type[T]) -> Iterator[type[T]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)
