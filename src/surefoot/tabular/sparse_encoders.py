"""Encoders that convert a text or high-cardinality categorical column to embedding-bag inputs.

Each row has `slot_count` slots. A slot is one embedding-bag entry: an id (a vocabulary index from
1, or 0 for padding) and its weight. Each encoder has these methods:

- `encode` returns the features [row_count, 2 * slot_count], with the ids before the weights, and
  an input warning for each row, which is "" unless the value is out of distribution.
- `encode_primitives` is a fast path of `encode` for a few records (rows passed as dicts).
- `decode` converts the features back to one number per row, and `format_value` formats that number.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from surefoot.tabular.dense_encoders import CategoryEncoder, EncodedColumn
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.parsing.values import convert_to_text

MAX_VOCABULARY_SIZE = 8192  # Per column. The most frequent terms are kept.
MAX_SLOT_COUNT = 128
MAX_VOCABULARY_ROWS = 100_000  # The sample from which a text vocabulary is built.
TEXT_BATCH_SIZE = 10_000
HASH_BUCKET_COUNT = 2**22
MAX_UNSEEN_RATE = 0.01  # Above this expected rate of unseen categories, they get no input warning.
# A token is a word or one other character. Chinese and Japanese have no spaces between words, so
# each of their characters is a token.
_TOKEN = r"[^\W\u3040-\u9fff]+|\S"
# Reverts the typographic quotes and dashes that word processors insert.
_ASCII_PUNCTUATION = str.maketrans("“”„‘’–—", '"""' + "''--")  # noqa: RUF001


@dataclass(frozen=True)
class HighCardinalityEncoder:
    """Encodes a categorical column with many categories as one embedding id per row.

    Attributes:
        category_encoder: Maps each value to its code: its category's rank by frequency, from 0.
        vocabulary_size: The number of ids. The last id represents all rare and unseen values.
        allows_unseen: Whether unseen values are so frequent that they get no input warning.
        kind: The encoder type.
    """

    category_encoder: CategoryEncoder
    vocabulary_size: int
    allows_unseen: bool
    kind: Literal["many categories"] = "many categories"

    @classmethod
    def fit(
        cls, category_encoder: CategoryEncoder, column: pd.Series, independent_values: pd.Series
    ) -> Self:
        """Fit the encoder on the training rows.

        Args:
            category_encoder: An encoder that was fitted on `column`.
            column: The training values.
            independent_values: The values of one training row from each group of dependent rows,
                such as one customer's. They estimate the rate of unseen categories.

        Returns:
            The fitted encoder.
        """
        codes, _ = category_encoder.compute_codes(column)
        counts = np.bincount(codes, minlength=len(category_encoder.categories))
        frequent_count = min(int((counts > 1).sum()), MAX_VOCABULARY_SIZE)
        # Good-Turing estimate: the rate of unseen values is about the fraction of singletons.
        independent_codes, _ = category_encoder.compute_codes(independent_values)
        singleton_count = (np.bincount(independent_codes) == 1).sum()
        allows_unseen = bool(singleton_count > MAX_UNSEEN_RATE * len(independent_values))
        if allows_unseen:  # Rare and unseen values are then equivalent, so rare ones aren't stored.
            frequent_categories = category_encoder.categories[:frequent_count]
            category_encoder = replace(category_encoder, categories=frequent_categories)
        return cls(category_encoder, frequent_count + 1, allows_unseen)

    @property
    def name(self) -> str:
        """The column name."""
        return self.category_encoder.name

    @property
    def slot_count(self) -> int:
        """The number of ids per row."""
        return 1

    def encode(self, column: pd.Series, _: ParsingConventions) -> EncodedColumn:
        """Encode a column.

        Args:
            column: Values of any dtype.

        Returns:
            Each row's id and a weight of 1 [row_count, 2], and the input warnings [row_count].
        """
        return self._encode_codes(*self.category_encoder.compute_codes(column))

    def encode_primitives(
        self, values: Sequence[Any], _: ParsingConventions
    ) -> EncodedColumn | None:
        """Encode a few Python values without pandas.

        Args:
            values: One value per record.

        Returns:
            The result of `encode`, or None if a value requires that method.
        """
        result = self.category_encoder.compute_primitive_codes(values)
        return None if result is None else self._encode_codes(*result)

    def decode(self, features: np.ndarray) -> np.ndarray:
        """Recover the category codes.

        Args:
            features: This column's features [row_count, 2].

        Returns:
            The codes [row_count]. A rare or unseen value has the code `vocabulary_size - 1`.
        """
        return features[:, 0].astype(int) - 1

    def format_value(self, code: float) -> str:
        """Format a decoded value.

        Args:
            code: A category code, as `decode` returns it.

        Returns:
            The category, or a placeholder for a rare or unseen one.
        """
        is_frequent = code < self.vocabulary_size - 1
        return self.category_encoder.get_category_name(code if is_frequent else -1)

    def _encode_codes(self, codes: np.ndarray, input_warnings: np.ndarray) -> EncodedColumn:
        is_out_of_vocabulary = (codes < 0) | (codes >= self.vocabulary_size)
        ids = np.where(is_out_of_vocabulary, self.vocabulary_size, codes + 1)
        if self.allows_unseen:
            input_warnings[:] = ""
        return np.column_stack([ids, np.ones(len(ids))]), input_warnings


@dataclass(frozen=True)
class TextEncoder:
    """Encodes text as TF-IDF weights of word unigrams and bigrams, stored only as hashes.

    Attributes:
        name: The column name.
        term_hashes: The hash of each term in the vocabulary, in ascending order.
        idf: The inverse document frequency of each term.
        slot_count: The number of ids per row. A longer text keeps its highest-weighted terms.
        uses_character_ngrams: Whether the terms are character n-grams instead, which is true if
            most training texts are a single token, such as a product code.
        kind: The encoder type.
    """

    name: str
    term_hashes: list[int]
    idf: list[float]
    slot_count: int
    uses_character_ngrams: bool
    kind: Literal["text"] = "text"

    @classmethod
    def fit(cls, name: str, column: pd.Series) -> Self:
        """Build the vocabulary from the terms that occur in at least two training rows.

        Args:
            name: The column name.
            column: The training texts.

        Returns:
            The fitted encoder.
        """
        stride = 1 + len(column) // MAX_VOCABULARY_ROWS
        texts = convert_to_text(column.iloc[::stride]).fillna("").tolist()
        uses_character_ngrams = _are_mostly_single_tokens(texts)
        counts = _count_terms(texts, uses_character_ngrams)
        terms, row_counts = np.unique(counts.indices, return_counts=True)
        frequent_indices = np.argsort(-row_counts, kind="stable")[:MAX_VOCABULARY_SIZE]
        is_repeated = row_counts[frequent_indices] > 1
        kept_indices = np.sort(frequent_indices[is_repeated])
        term_hashes = terms[kept_indices]
        terms_per_row = counts[:, term_hashes].getnnz(axis=1)
        # 99% of the training texts fit in the slots, unless that exceeds MAX_SLOT_COUNT.
        slot_count = int(np.clip(np.quantile(terms_per_row, 0.99), 1, MAX_SLOT_COUNT))
        idf = (1 + np.log(counts.shape[0] / row_counts[kept_indices])).round(4)
        return cls(name, term_hashes.tolist(), idf.tolist(), slot_count, uses_character_ngrams)

    @property
    def vocabulary_size(self) -> int:
        """The number of terms."""
        return len(self.term_hashes)

    def encode(self, column: pd.Series, _: ParsingConventions) -> EncodedColumn:
        """Encode a column.

        Args:
            column: The texts.

        Returns:
            The ids and L2-normalized weights [row_count, 2 * slot_count], and empty warnings.
        """
        return self._encode_texts(convert_to_text(column).fillna("").tolist())

    def encode_primitives(
        self, values: Sequence[Any], _: ParsingConventions
    ) -> EncodedColumn | None:
        """Encode a few Python values without pandas.

        Args:
            values: One value per record.

        Returns:
            The result of `encode`, or None if a value requires that method.
        """
        # `convert_to_text` may rewrite a string that is a number.
        are_nonnumeric_strings = all(
            isinstance(value, str) and re.search(r"[^\d\s.,-]", value) for value in values
        )
        return self._encode_texts(values) if are_nonnumeric_strings else None

    def decode(self, features: np.ndarray) -> np.ndarray:
        """Count each row's terms, since hashes cannot be converted back to text.

        Args:
            features: This column's features [row_count, 2 * slot_count].

        Returns:
            The term counts [row_count], as floats.
        """
        return (features[:, : self.slot_count] > 0).sum(axis=1).astype(float)

    def format_value(self, term_count: float) -> str:
        """Format a decoded value.

        Args:
            term_count: The number of a row's slots that contain a term.

        Returns:
            A description of the text by its term count.
        """
        return f"a text of {term_count:g} known terms"

    @cached_property
    def _vocabulary_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """`term_hashes` and `idf`. An appended sentinel keeps `searchsorted` results in range."""
        return np.array([*self.term_hashes, HASH_BUCKET_COUNT]), np.array(self.idf)

    def _encode_texts(self, texts: Sequence[str]) -> EncodedColumn:
        ids = np.zeros((len(texts), self.slot_count), np.float32)
        weights = np.zeros_like(ids)
        for start in range(0, len(texts), TEXT_BATCH_SIZE):
            batch = texts[start : start + TEXT_BATCH_SIZE]
            row_indices, term_indices, term_weights = self._compute_term_weights(batch)
            # Fill each row's slots with its terms in descending order of weight.
            order = np.lexsort((term_indices, -term_weights, row_indices))
            slots = np.arange(len(row_indices)) - np.searchsorted(row_indices, row_indices)
            has_slot = slots < self.slot_count
            sources = order[has_slot]
            destinations = (start + row_indices[has_slot], slots[has_slot])
            ids[destinations] = term_indices[sources] + 1
            weights[destinations] = term_weights[sources]
        weights /= np.linalg.norm(weights, axis=1, keepdims=True).clip(1e-9)
        return np.hstack([ids, weights]), np.full(len(texts), "", object)

    def _compute_term_weights(
        self, texts: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the TF-IDF matrix in COO form: ascending row indices, term indices, weights."""
        term_hashes, idf = self._vocabulary_arrays
        counts = _count_terms(texts, self.uses_character_ngrams)
        row_indices = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        term_indices = np.searchsorted(term_hashes, counts.indices)
        is_in_vocabulary = term_hashes[term_indices] == counts.indices
        term_indices = term_indices[is_in_vocabulary]
        weights = (1 + np.log(counts.data[is_in_vocabulary])) * idf[term_indices]
        return row_indices[is_in_vocabulary], term_indices, weights


SparseEncoder = HighCardinalityEncoder | TextEncoder


def compute_tfidf(texts: Sequence[str]) -> Any:
    """Compute TF-IDF features over the terms that occur in at least two texts.

    Args:
        texts: The texts, which are tokenized as in `TextEncoder`.

    Returns:
        A sparse matrix [text_count, term_count] with L2-normalized rows.
    """
    from sklearn.feature_extraction.text import TfidfTransformer  # Slow to import.

    counts = _count_terms(texts, _are_mostly_single_tokens(texts))
    terms, row_counts = np.unique(counts.indices, return_counts=True)
    counts = counts[:, terms[row_counts > 1]]
    return TfidfTransformer(sublinear_tf=True).fit_transform(counts) if counts.nnz else counts


def _are_mostly_single_tokens(texts: Sequence[str]) -> bool:
    """Return whether most texts are a single token, such as a product code or a DNA sequence."""
    token_counts = [len(re.findall(_TOKEN, text)) for text in texts[:TEXT_BATCH_SIZE] if text]
    return token_counts.count(1) > len(token_counts) / 2


def _count_terms(texts: Iterable[str], uses_character_ngrams: bool) -> Any:
    """Return a CSR matrix [text_count, HASH_BUCKET_COUNT] of hashed term counts."""
    from sklearn.feature_extraction.text import HashingVectorizer  # Slow to import.

    options: dict[str, Any] = {"token_pattern": _TOKEN, "ngram_range": (1, 2)}
    if uses_character_ngrams:
        options = {"analyzer": "char_wb", "ngram_range": (2, 4)}
    vectorizer = HashingVectorizer(
        **options, n_features=HASH_BUCKET_COUNT, alternate_sign=False, norm=None
    )
    return vectorizer.transform(map(_normalize_text, texts))


def _normalize_text(text: str) -> str:
    """Normalize Unicode, and replace runs of 3 or more digits with zeros: 555-0199 is 000-0000."""
    text = unicodedata.normalize("NFKC", text).translate(_ASCII_PUNCTUATION)
    return re.sub(r"\d{3,}", lambda number: "0" * len(number[0]), text)
