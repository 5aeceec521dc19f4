"""Recognizes durations in text, and normalizes them for `pd.to_timedelta`."""

import re

import pandas as pd

# Each unit's name for pandas, and a pattern of its aliases. The longest unit is first.
_UNITS = {
    "W": "weeks?|wks?|w",
    "days": "days?|d",
    "h": "hours?|hrs?|h",
    "min": "minutes?|mins?|m",
    "s": "seconds?|secs?|s",
    "ms": "milliseconds?|ms",
}
_MAX_SYMBOL_LENGTH = 2  # A unit up to this length must be lowercase: "2H" may be a code.
_AMOUNT = r"\d+(?:\.\d+|,\d\d?)?"  # 1,000 would be ambiguous.
_COMPONENTS = "".join(rf"(?:{_AMOUNT} ?(?:{pattern}),? ?(?:and )?)?" for pattern in _UNITS.values())
_DAYS_AND_CLOCK = r"-?\d+ days?,? \+?\d\d?:\d\d:\d\d(?:\.\d+)?"  # From pandas and `datetime`.
# Years and months have no fixed length, so they must be zero.
_ISO_8601 = (
    rf"-?P(?:0+Y)?(?:0+M)?(?:{_AMOUNT}W)?(?:{_AMOUNT}D)?"
    rf"(?:T(?:{_AMOUNT}H)?(?:{_AMOUNT}M)?(?:{_AMOUNT}S)?)?"
)


def get_unit_length(unit: str) -> pd.Timedelta | None:
    """Look up the length of a time unit.

    Args:
        unit: A unit such as "min". Names of one or two characters are case-sensitive.

    Returns:
        The length, or None if `unit` is not a time unit. "m" may mean meters, so it has none.
    """
    if unit == "m":
        return None
    if len(unit) > _MAX_SYMBOL_LENGTH:
        unit = unit.lower()
    for name, pattern in _UNITS.items():
        if re.fullmatch(pattern, unit):
            return pd.Timedelta(1, name)
    return None


def match_compound_durations(text: pd.Series) -> pd.Series:
    """Detect the strings that can only be durations: `1h 25m`, `0 days 08:22:00` or `PT5M`.

    Args:
        text: Stripped strings, none missing.

    Returns:
        A boolean mask with the index of `text`.
    """
    has_components = text.str.fullmatch(f"(?i)-?{_COMPONENTS}") & text.str.contains(r"[A-Za-z].*\d")
    is_iso = text.str.fullmatch(_ISO_8601) & text.str.contains(r"\d")
    return (has_components | is_iso | text.str.fullmatch(_DAYS_AND_CLOCK)).astype(bool)


def extract_single_units(text: pd.Series) -> pd.Series:
    """Extract the time unit of strings such as `45m` or `2 Hours`, but not of codes such as `2H`.

    Args:
        text: Stripped strings, none missing.

    Returns:
        The units, indexed by the rows that consist of one number and one time unit.
    """
    is_single = text.str.fullmatch(rf"(?i)-?{_AMOUNT} ?(?:{'|'.join(_UNITS.values())})")
    units = text[is_single.astype(bool)].str.replace(r"^[-\d., ]+", "", regex=True)
    return units[(units.str.len() > _MAX_SYMBOL_LENGTH) | units.str.islower()]


def match_durations(text: pd.Series) -> pd.Series:
    """Detect the values that must be converted as durations, not read as a number with a unit.

    Values with one unit, such as `5 min`, match only if the column mixes time units. Days always
    match.

    Args:
        text: The stripped strings of one column, none missing.

    Returns:
        A boolean mask with the index of `text`.
    """
    is_compound = match_compound_durations(text)
    units = extract_single_units(text)
    lengths = {get_unit_length(unit) for unit in units.unique()}
    # Among days and weeks alone, "m" means months.
    if not (is_compound.any() or lengths & {get_unit_length("h"), get_unit_length("s")}):
        units = units[units != "m"]
        lengths.discard(None)
    if not (is_compound.any() or len(lengths) > 1):
        units = units[units.isin(["day", "days"])]  # pandas omits a time of 00:00:00.
    return is_compound | text.index.isin(units.index)


def parse_durations(text: pd.Series) -> pd.Series:
    """Parse duration strings.

    Args:
        text: Strings that `match_compound_durations` or `extract_single_units` recognizes.

    Returns:
        Timedeltas, and NaT for invalid strings.
    """
    # pandas' ISO 8601 parser misreads fractions (PT1.5H) and rejects PT100M, so those are
    # rewritten in the form "1.5h".
    text = text.str.replace(r"P(?:0+Y)?(?:0+M)?", "", regex=True).str.replace("T", "")
    text = text.mask(text.isin(["", "-"]), "0s").str.lower().str.replace("and", "")
    text = text.str.replace(r"(\d),(\d)", r"\1.\2", regex=True)
    for name, pattern in _UNITS.items():
        text = text.str.replace(rf"(\d) ?(?:{pattern})(\d|\W|$)", rf"\1{name}\2", regex=True)
    return pd.to_timedelta(text, errors="coerce")
