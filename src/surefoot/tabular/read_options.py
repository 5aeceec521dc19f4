"""The options with which a preprocessor reads its input."""

from dataclasses import dataclass, field

from surefoot.tabular.parsing.conventions import ParsingConventions


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. Preprocessors of other inputs ignore these options.

    Attributes:
        conventions: The decimal separator and date order. A field that is None is inferred from
            the values, or else taken from the training table.
        sheet: The name of the worksheet to read from a spreadsheet.
        strict_targets: Whether an unparsable target raises an error instead of being missing.
        with_missing_masks: Whether a chunk that has input warnings also gets a mask of the missing
            values of each numeric or date column (`InputChunk.missing_masks`).
    """

    conventions: ParsingConventions = field(default_factory=ParsingConventions)
    sheet: str | None = None
    strict_targets: bool = False
    with_missing_masks: bool = False
