"""Matches values to the categories or class labels of a model, tolerating formatting variants.

A normalized string is in Unicode NFKC form, stripped, and has single spaces between its words.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from surefoot.tabular.parsing.values import NA_MARKERS, NA_WORDS, convert_to_text

# `pd.read_csv` turns all of these into NaN.
PANDAS_NA = {"", "NA", "N/A", "n/a", "NaN", "nan", "None", "NULL", "null", "<NA>", "#N/A", "#NA"}
# Case may be significant in a code: a value of up to _MAX_CODE_LENGTH characters, or in mixed case.
# Its case variants are merged only if the most frequent one has this fraction of their rows.
_MIN_DOMINANT_FRACTION = 0.95
_MAX_CODE_LENGTH = 2
# The keys are results of `_compute_match_key`. PostgreSQL writes t and f.
_BOOLEANS = {"true": True, "t": True, "1.": True, "false": False, "f": False, "0.": False}


def factorize_strings(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Factorize a column, and normalize the Unicode form and whitespace of its distinct values.

    Args:
        column: Values of any dtype.

    Returns:
        Each row's index into the normalized strings, and those strings. A missing value is "".
        The strings may repeat, since distinct values can have the same normalized form.
    """
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    texts = convert_to_text(pd.Series(distinct)).fillna("")
    return codes, [" ".join(unicodedata.normalize("NFKC", text).split()) for text in texts]


def fold_case(text: str) -> str:
    """Convert a string to lowercase, and remove its trailing periods.

    Args:
        text: A normalized string.

    Returns:
        The folded string, or "" for a missing-value marker such as `NA`.
    """
    lowercase = text.lower()
    return "" if lowercase in NA_MARKERS else lowercase.rstrip(".")


def merge_category_variants(counts: pd.Series) -> pd.Series:
    """Merge variants such as "North", "north" and "NORTH." into the most frequent one.

    Case is preserved where it appears significant: in short or mixed-case codes with several
    frequent variants, such as the genotypes `AA`, `Aa` and `aa`.

    Args:
        counts: Row counts, indexed by normalized string.

    Returns:
        Row counts indexed by category, in descending order.
    """
    if _are_boolean(counts.index):
        counts = _merge_booleans(counts)
    variants_by_key: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for text, count in counts.sort_values(ascending=False, kind="stable").items():
        variants_by_key[fold_case(text) or text].append((text, count))

    merged: dict[str, int] = {}
    for key, variants in variants_by_key.items():
        total_count = sum(count for _, count in variants)
        dominant_text, dominant_count = variants[0]
        has_mixed_case = any(re.search("[a-z][A-Z]", text) for text, _ in variants)
        is_code = len(key) <= _MAX_CODE_LENGTH or has_mixed_case
        if is_code and dominant_count < _MIN_DOMINANT_FRACTION * total_count:
            merged.update(variants)
        else:
            merged[dominant_text] = total_count
    return pd.Series(merged).sort_values(ascending=False, kind="stable")


def match_categories(texts: Sequence[str], categories: Sequence[str]) -> np.ndarray:
    """Match strings to categories, exactly or else approximately.

    An approximate match must be unique: "north" matches "North", and "7" matches "007", but `AA`,
    `Aa` and `aa` stay distinct if all are categories. Among boolean categories, True matches 1
    and False matches 0.

    Args:
        texts: Normalized strings.
        categories: The categories seen in training.

    Returns:
        The index of each string's category, or -1 if it has no match.
    """
    index_by_category = {category: index for index, category in enumerate(categories)}
    index_by_key = _build_match_key_index(categories)
    na_indices = [index for category, index in index_by_category.items() if category in PANDAS_NA]

    def find_index(text: str) -> int:
        if text in index_by_category:
            return index_by_category[text]
        key = _compute_match_key(text)
        if key in index_by_key:
            return index_by_key[key]
        # pandas may have read the category "NA" as NaN, so a missing value matches it.
        if len(na_indices) == 1 and (not fold_case(text) or text in PANDAS_NA):
            return na_indices[0]
        return -1

    return np.array([find_index(text) for text in texts], int)


def is_missing_marker(text: str) -> bool:
    """Check whether a string denotes a missing value, as "", "n/a" and "unknown" do.

    Args:
        text: A normalized string.

    Returns:
        Whether it is empty, or is in `NA_MARKERS` or `NA_WORDS` regardless of case.
    """
    return not fold_case(text) or text.lower() in NA_WORDS


def match_labels(column: pd.Series, classes: Sequence[Any]) -> np.ndarray:
    """Convert a column of labels to the model's class labels.

    Args:
        column: The labels, in any dtype.
        classes: The model's class labels.

    Returns:
        An object array [row_count]. A missing label is None, and an unmatched one is unchanged.
    """
    text_indices, texts = factorize_strings(column)
    class_text_indices, class_texts = factorize_strings(pd.Series(classes, dtype=object))
    categories = [class_texts[index] for index in class_text_indices]
    class_indices = match_categories(texts, categories)[text_indices]
    matched_labels = np.array(classes, object)[class_indices]
    labels = np.where(class_indices < 0, column.astype(object), matched_labels)
    # `match_categories` maps every missing value to a class named NA. Only an exact match counts.
    is_exact_match = np.isin(texts, class_texts)
    is_missing = np.array([is_missing_marker(text) for text in texts]) & ~is_exact_match
    labels[is_missing[text_indices]] = None
    return labels


def _build_match_key_index(categories: Sequence[str]) -> dict[str, int]:
    """Map each `_compute_match_key` result that only one category has to that category's index."""
    keys = [_compute_match_key(category) for category in categories]
    key_counts = Counter(keys)
    index_by_key = {key: index for index, key in enumerate(keys) if key_counts[key] == 1}
    if _are_boolean(categories):
        for boolean_key, value in _BOOLEANS.items():
            indices = [index for index, key in enumerate(keys) if _BOOLEANS.get(key) is value]
            if len(indices) == 1:
                index_by_key[boolean_key] = indices[0]
    return index_by_key


def _are_boolean(texts: Iterable[str]) -> bool:
    """Return whether every string denotes true, false or a missing value."""
    return all(_compute_match_key(text) in _BOOLEANS or is_missing_marker(text) for text in texts)


def _merge_booleans(counts: pd.Series) -> pd.Series:
    """Add the counts of True, TRUE and 1 to the most frequent of them; likewise for False."""
    counts = counts.sort_values(ascending=False, kind="stable")
    most_frequent: dict[bool | str, str] = {}
    names = []
    for text in counts.index:
        value = _BOOLEANS.get(_compute_match_key(text), text)
        names.append(most_frequent.setdefault(value, text))
    return counts.groupby(pd.Index(names), sort=False).sum()


def _compute_match_key(text: str) -> str:
    """Return a key that ignores case, and a number's leading and trailing zeros: "007" is "7."."""
    number = re.fullmatch(r"\+?0*(\d+)(?:[.,](\d*?)0*)?", text)
    if number:
        return f"{number[1]}.{number[2] or ''}"
    return fold_case(text) or text.lower()
