"""The stored names of the drift signals, which key histograms and autocorrelation times.

A signal is a quantity that is tested for drift. Its type is "column" for an input column, or
"model" for a value that the model computes. A stored name encodes both the type and the name: model
signals have reserved names, and a column keeps its name, with a prefix if that name is reserved.
"""

from surefoot.monitoring.drift import SignalKey
from surefoot.monitoring.reference import (
    LAYER_SIGNAL_PREFIX,
    OOD_SIGNAL_NAME,
    PREDICTION_SIGNAL_NAME,
)

# These strings are the file format, and must not be changed.
_STORED_NAMES = {PREDICTION_SIGNAL_NAME: "the predictions", OOD_SIGNAL_NAME: "the novelty score"}
_STORED_LAYER_PREFIX = "the paths at "
_ESCAPE_PREFIX = "$column:"

_SIGNAL_NAMES = {stored_name: name for name, stored_name in _STORED_NAMES.items()}


def encode_signal_key(key: SignalKey) -> str:
    """Return the stored name of a signal. Distinct keys have distinct stored names.

    Args:
        key: The signal's type and name.
    """
    signal_type, name = key
    if signal_type == "column":
        has_reserved_prefix = name.startswith((_STORED_LAYER_PREFIX, _ESCAPE_PREFIX))
        return _ESCAPE_PREFIX + name if has_reserved_prefix or name in _SIGNAL_NAMES else name
    if name.startswith(LAYER_SIGNAL_PREFIX):
        return _STORED_LAYER_PREFIX + name.removeprefix(LAYER_SIGNAL_PREFIX)
    return _STORED_NAMES[name]


def decode_signal_key(stored_name: str) -> SignalKey:
    """Return the type and name of a stored signal.

    Args:
        stored_name: The value that `encode_signal_key` returned.
    """
    if stored_name in _SIGNAL_NAMES:
        return "model", _SIGNAL_NAMES[stored_name]
    if stored_name.startswith(_STORED_LAYER_PREFIX):
        return "model", LAYER_SIGNAL_PREFIX + stored_name.removeprefix(_STORED_LAYER_PREFIX)
    return "column", stored_name.removeprefix(_ESCAPE_PREFIX)
