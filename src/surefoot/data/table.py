"""The data module for a user's table file: type inference, parsing and cleaning."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd

from surefoot.data.module import DataModule, Examples
from surefoot.errors import SurefootError
from surefoot.tabular.categories import is_missing_marker
from surefoot.tabular.cleaning import Cleaner
from surefoot.tabular.identifiers import classify_identifier
from surefoot.tabular.labeled_table import LabeledTable, read_table
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.parsing.numbers import DecimalSeparator
from surefoot.tabular.parsing.values import convert_to_text, raise_invalid_value
from surefoot.tabular.readers.table_files import find_column, normalize_column_name
from surefoot.tabular.table import ParsedTable
from surefoot.tabular.targets import encode_target
from surefoot.tabular.type_inference import (
    count_values,
    infer_column_type,
    is_date_column,
    is_numeric_column,
)
from surefoot.task import Label

# The parser for each inferred column type. A column of any other type is dropped. Three types may
# be identifiers: "integer" (repeated integers, which may be categories), "counter" (distinct,
# nearly consecutive integers) and "code" (an identifier whose characters may be informative).
PARSER_BY_TYPE = {
    "number": "number",
    "integer": "number",
    "counter": "number",
    "date": "date",
    "category": "category",
    "free text": "text",
    "code": "text",
}
# Column selection, which uses the training targets, may retype or drop a feature of these types.
IDENTIFIER_CANDIDATE_TYPES = ("integer", "counter", "code", "category")
# The types that identify a row or a group of rows, in order of precedence.
IDENTIFIER_TYPES = ("group", "id", "counter", "code")
# Why a column of each type is dropped if the model has no embeddings.
TEXT_DROP_REASONS = {"free text": "free text", "code": "id"}
# The file formats that distinguish the string "1" from the number 1.
TYPED_FILE_SUFFIXES = {".parquet", ".json", ".jsonl", ".ndjson"}
MIN_ROWS = 20  # In the training file, counting only the rows that have a target.

# The column name, or None, for each of the keys target, id, group, time and weight.
SpecialColumns = dict[str, str | None]


class TableData(DataModule):
    """A table in a delimited text, JSON, Parquet or spreadsheet file (`dataset=table`).

    Args:
        data_dir: Unused, because nothing is downloaded.
        path: The table file.
        target: The column to predict.
        test_path: A separate file of test rows.
        sheet: The worksheet of a spreadsheet. None detects it.
        decimal: The decimal separator. None detects it.
        day_first: Whether the day precedes the month in dates. None detects it.
        id: The column of row ids. The saved model and the report contain ids only if it is set.
        group: Rows with equal values in this column stay in one split.
        time: The column for a split by time, in which the latest rows are the test rows.
        weight: The column of sample weights.
        ignore: The columns that are not features.
        numbers: The columns to parse as numbers, regardless of the inferred type.
        dates: The columns to parse as dates.
        categories: The columns to parse as categories.
        text: The columns to parse as free text.
        na_values: Additional missing-value markers, for all columns.
        keep_outliers: Whether to keep extreme targets, and values that look like missing-value
            sentinels, such as -999.
        **split_options: The split fractions, seed, folds and task of `DataModule`.
    """

    def __init__(
        self,
        data_dir: Path,
        path: Path,
        target: str,
        test_path: Path | None = None,
        sheet: str | None = None,
        decimal: DecimalSeparator | None = None,
        day_first: bool | None = None,
        id: str | None = None,
        group: str | None = None,
        time: str | None = None,
        weight: str | None = None,
        ignore: Sequence[str] = (),
        numbers: Sequence[str] = (),
        dates: Sequence[str] = (),
        categories: Sequence[str] = (),
        text: Sequence[str] = (),
        na_values: Sequence[str] = (),
        keep_outliers: bool = False,
        **split_options: Any,
    ) -> None:
        self.path = path
        self.test_path = test_path
        self.sheet = sheet
        self.conventions = ParsingConventions(decimal, day_first)
        self.special_columns: SpecialColumns = {
            "target": target,
            "id": id,
            "group": group,
            "time": time,
            "weight": weight,
        }
        self.ignore = ignore
        self.na_values = na_values
        self.keep_outliers = keep_outliers
        self.declared_columns = {
            "number": numbers,
            "date": dates,
            "category": categories,
            "free text": text,
        }
        super().__init__(data_dir, **split_options)

    @override
    def read(self) -> Examples:
        """Read the training file and any test file. Only the former determines the column types."""
        cleaner = Cleaner(self.na_values, self.keep_outliers)
        training = self._read_training_table(cleaner)
        columns: SpecialColumns = {
            key: training.resolve_column_name(name) if name else name
            for key, name in self.special_columns.items()
        }
        target = str(columns["target"])
        time = columns["time"]
        column_types = self._infer_column_types(training, columns)
        drop_reasons = self._find_dropped_columns(training, column_types)
        feature_parsers = {
            name: PARSER_BY_TYPE[column_type]
            for name, column_type in column_types.items()
            if name not in drop_reasons
        }
        parsers = _add_time_parser(feature_parsers, training, time, column_types)
        target_parser = {target: "number"} if training.task == "regression" else {}
        units = training.infer_units(parsers | target_parser)

        values = training.parse(parsers, units, training)
        training, values = _clean_table(training, values, time, cleaner)
        files = [training]
        if self.test_path:
            test = self._read_test_table(self.test_path, training, cleaner)
            files.append(test)
            # An identifier column that the test file lacks cannot be a feature.
            for name in list(feature_parsers):
                if column_types[name] in IDENTIFIER_TYPES and find_column(test.frame, name) is None:
                    drop_reasons[name] = "id"
                    del feature_parsers[name]
                    del parsers[name]
            # Each file has its own parsing conventions, so they are concatenated after parsing.
            values = pd.concat([values, test.parse(parsers, units, training)])

        targets, classes = self._encode_targets(files, target)
        identifier_columns = _list_identifier_columns(column_types)
        feature_types = {name: column_types[name] for name in feature_parsers}
        table = ParsedTable(
            values[list(feature_parsers)].reset_index(drop=True),
            self._list_input_columns(training, target),
            target,
            _list_row_id_columns(training, columns["id"], column_types, drop_reasons),
            training.conventions,
            units,
            text_columns=[name for name, parser in feature_parsers.items() if parser == "text"],
            group_columns=identifier_columns,
            identifier_candidates=self._find_identifier_candidates(training, feature_types),
            dropped_columns=drop_reasons,
            na_values={name: cleaner.get_na_values(name) for name in [*feature_parsers, target]},
        )
        training_count = len(training.frame)
        weights = None
        if columns["weight"]:
            weights = np.ones(len(targets))  # Test rows are not weighted.
            weights[:training_count] = training.parse_weights(columns["weight"])
        return Examples(
            table,
            targets,
            classes,
            test_rows=np.arange(training_count, len(targets)) if self.test_path else None,
            stored_ids=_concatenate_ids(files, columns["id"]),
            id_candidates=pd.DataFrame(
                {name: _concatenate_ids(files, name) for name in table.id_columns}
            ),
            groups=_concatenate_groups(files, identifier_columns),
            group_by=columns["group"],
            times=_require_timestamps(values[time]) if time else None,
            notes=_list_notes(files, target, classes, is_task_inferred=not self.requested_task),
            warnings=cleaner.list_warnings(),
            weights=weights,
        )

    def _read_training_table(self, cleaner: Cleaner) -> LabeledTable:
        """Read the rows that have a target and a nonzero weight, with missing values masked."""
        frame = read_table(self.path, self.sheet)
        self._learn_na_words(frame, cleaner)
        table = self._build_labeled_table(
            self.path, cleaner.mask_table(frame), self.requested_task, ParsingConventions()
        )
        weight_column = self.special_columns["weight"]
        if weight_column:
            table = table.drop_zero_weight_rows(weight_column)
        _check_row_count(table, MIN_ROWS)
        return table

    def _read_test_table(
        self, path: Path, training: LabeledTable, cleaner: Cleaner
    ) -> LabeledTable:
        frame = cleaner.mask_table(read_table(path, self.sheet))
        table = self._build_labeled_table(path, frame, training.task, training.conventions)
        _check_row_count(table, 1)
        return table

    def _build_labeled_table(
        self, path: Path, frame: pd.DataFrame, task: str | None, fallback: ParsingConventions
    ) -> LabeledTable:
        target = str(self.special_columns["target"])
        return LabeledTable.from_frame(path.name, frame, target, task, self.conventions, fallback)

    def _learn_na_words(self, frame: pd.DataFrame, cleaner: Cleaner) -> None:
        """Learn missing-value markers from each column that may be parsed as numbers or dates."""
        exempt_names = [
            *self.ignore,
            *self.declared_columns["category"],
            *self.declared_columns["free text"],
        ]
        exempt_names += [self.special_columns[key] or "" for key in ("id", "group", "weight")]
        if self.requested_task == "classification":
            exempt_names.append(str(self.special_columns["target"]))
        exempt_keys = set(map(normalize_column_name, exempt_names))
        for name in frame:
            if normalize_column_name(name) not in exempt_keys:
                cleaner.learn_na_words(frame[name])

    def _encode_targets(
        self, files: Sequence[LabeledTable], target: str
    ) -> tuple[np.ndarray, Sequence[Label] | None]:
        """Return the class indices or values of all files, and the class labels."""
        labels = pd.concat(file.labels for file in files)
        return encode_target(labels, files[0].task, _has_string_labels(files[0], target))

    def _list_input_columns(self, table: LabeledTable, target: str) -> list[str]:
        """Return the column names to assume for new rows that have no header."""
        return [name for name in table.frame.columns if name != target]

    def _infer_column_types(self, table: LabeledTable, columns: SpecialColumns) -> dict[str, str]:
        """Return the type of every column except the target and the weight.

        Ignored columns are included, because they may still identify rows or groups.
        """
        declared_types = self._resolve_declared_types(table)
        declared_types |= {str(columns[key]): key for key in ("id", "group") if columns[key]}
        excluded_names = [name for name in (columns["target"], columns["weight"]) if name]
        frame = table.frame.drop(columns=excluded_names)
        column_types = {}
        for name in frame:
            if name in declared_types:
                column_types[name] = declared_types[name]
                continue
            column_type: str = infer_column_type(frame[name])
            if name != columns["time"]:
                column_type = classify_identifier(frame, name, column_type) or column_type
            elif column_type == "category":
                column_type = _infer_time_type(frame[name], None)
            column_types[name] = column_type
        return column_types

    def _resolve_declared_types(self, table: LabeledTable) -> dict[str, str]:
        """Return the type of each column in `numbers`, `dates`, `categories` or `text`."""
        declared_types: dict[str, str] = {}
        for column_type, names in self.declared_columns.items():
            for name in map(table.resolve_column_name, names):
                first_type = declared_types.setdefault(name, column_type)
                if first_type != column_type:
                    raise SurefootError(
                        f"Column {name!r} is listed as {first_type} and {column_type}. Remove it "
                        "from one of the lists."
                    )
        return declared_types

    def _find_identifier_candidates(
        self, table: LabeledTable, feature_types: dict[str, str]
    ) -> dict[str, str]:
        """Return the features that `select_columns` may retype or drop, with their types."""
        categories = set(map(table.resolve_column_name, self.declared_columns["category"]))
        return {
            name: column_type
            for name, column_type in feature_types.items()
            if column_type in IDENTIFIER_CANDIDATE_TYPES and name not in categories
        }

    def _find_dropped_columns(
        self, table: LabeledTable, column_types: dict[str, str]
    ) -> dict[str, str]:
        """Return the columns that are dropped regardless of the targets, each with its reason."""
        reasons = {
            name: column_type
            for name, column_type in column_types.items()
            if column_type not in PARSER_BY_TYPE
        }
        if not self.requirements.uses_embeddings:
            for name, column_type in column_types.items():
                if column_type in TEXT_DROP_REASONS:
                    reasons[name] = TEXT_DROP_REASONS[column_type]
        if self.special_columns["id"]:
            reasons[table.resolve_column_name(self.special_columns["id"])] = "row id"
        for name in map(table.resolve_column_name, self.ignore):
            if name in column_types:
                reasons[name] = "ignored"
        return reasons


def _add_time_parser(
    feature_parsers: dict[str, str],
    table: LabeledTable,
    time_column: str | None,
    column_types: dict[str, str],
) -> dict[str, str]:
    """Return `feature_parsers` plus a parser for the time column, which need not be a feature."""
    if not time_column:
        return dict(feature_parsers)
    if feature_parsers.get(time_column) == "category":
        raise SurefootError(
            f"{time_column!r} cannot be both dataset.time and in dataset.categories."
        )
    time_type = _infer_time_type(table.frame[time_column], column_types.get(time_column))
    return feature_parsers | {time_column: time_type}


def _infer_time_type(column: pd.Series, column_type: str | None) -> str:
    """Return "date" or "number" for the time column, given its type as a feature."""
    if column_type in ("date", "number"):
        return column_type
    counts = count_values(column)
    if is_date_column(counts):
        return "date"
    if is_numeric_column(counts) or counts.index.str.isdigit().all():
        return "number"
    raise SurefootError(
        f"dataset.time needs dates or numbers, but column {column.name!r} contains neither."
    )


def _clean_table(
    table: LabeledTable, values: pd.DataFrame, time_column: str | None, cleaner: Cleaner
) -> tuple[LabeledTable, pd.DataFrame]:
    """Mask missing-value sentinels in the parsed `values`, and drop rows with outlier targets."""
    values = values.copy(deep=False)
    for name in values.select_dtypes("float").columns.difference([time_column], sort=False):
        values[name] = cleaner.clean_feature(values[name], table.frame[name])
    if table.task != "regression":
        return table, values
    targets = cleaner.clean_target(table.labels, table.frame[table.labels.name])
    has_target = targets.notna().to_numpy()
    return table.select_rows(has_target), values[has_target]


def _check_row_count(table: LabeledTable, min_count: int) -> None:
    if len(table.frame) < min_count:
        raise SurefootError(
            f"Only {len(table.frame)} rows of {table.file_name} have a {table.labels.name!r} "
            f"value: too few. The minimum is {min_count}."
        )


def _list_identifier_columns(column_types: dict[str, str]) -> list[str]:
    """Return the columns that identify rows or groups, in the order of IDENTIFIER_TYPES."""
    names = [name for name, column_type in column_types.items() if column_type in IDENTIFIER_TYPES]
    return sorted(names, key=lambda name: IDENTIFIER_TYPES.index(column_types[name]))


def _list_row_id_columns(
    table: LabeledTable,
    id_column: str | None,
    column_types: dict[str, str],
    drop_reasons: dict[str, str],
) -> list[str]:
    """Return `id_column` if it is set, or else the unique identifiers that are not ignored."""
    if id_column:
        return [id_column]
    return [
        name
        for name in _list_identifier_columns(column_types)
        if column_types[name] != "group"
        and table.frame[name].is_unique
        and drop_reasons.get(name) != "ignored"
    ]


def _concatenate_ids(files: Sequence[LabeledTable], id_column: str | None) -> np.ndarray:
    return np.concatenate([file.get_row_ids(id_column) for file in files])


def _concatenate_groups(files: Sequence[LabeledTable], names: list[str]) -> pd.DataFrame | None:
    if not names:
        return None
    return pd.concat([file.extract_id_columns(names) for file in files], ignore_index=True)


def _has_string_labels(table: LabeledTable, target: str) -> bool:
    """Check whether a typed file format stores the labels as strings, so that "1" stays "1"."""
    is_typed = not TYPED_FILE_SUFFIXES.isdisjoint(Path(table.file_name.lower()).suffixes)
    return is_typed and isinstance(table.frame[target].iloc[0], str)


def _require_timestamps(column: pd.Series) -> pd.Series:
    """Return the time column, or raise an error that names a row with a missing value."""
    is_missing = column.isna()
    if is_missing.any():
        raise_invalid_value(
            convert_to_text(column).fillna(""), is_missing, "is missing, and the split needs it"
        )
    return column


def _list_notes(
    files: Sequence[LabeledTable],
    target: str,
    classes: Sequence[Label] | None,
    is_task_inferred: bool,
) -> list[str]:
    """Describe the task, the labels that look like missing values, and the skipped rows."""
    task = f"classify {target} into {len(classes)} classes" if classes else f"regress {target}"
    hint = " Set dataset.task to change that." if is_task_inferred else ""
    notes = [f"Task: {task}.{hint}"]
    for label in classes or ():
        if is_missing_marker(str(label)):
            notes.append(
                f"{label!r} is a class. If it means that {target} is missing, empty those cells."
            )
    skipped_count = sum(file.skipped_count for file in files)
    if skipped_count:
        notes.append(f"Skipped {skipped_count:,} rows that have no {target}.")
    return notes
