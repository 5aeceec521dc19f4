"""Small data sets that scikit-learn and mlxtend include, so that they need no download."""

from typing import override

import torch

from surefoot.data.module import DataModule, Examples
from surefoot.tabular.table import ParsedTable


class Digits(DataModule):
    """1,797 handwritten digits of 8 × 8 pixels (Alpaydin and Kaynak 1998)."""

    @override
    def read(self) -> Examples:
        from sklearn.datasets import load_digits

        digits = load_digits()
        # The source's pixel values range from 0 to 16.
        images = torch.as_tensor(digits.images * (255 / 16)).round().byte().unsqueeze(1)
        return Examples(images, digits.target, classes=list(range(10)))


class Diabetes(DataModule):
    """Diabetes progression after one year in 442 patients (Efron et al. 2004)."""

    @override
    def read(self) -> Examples:
        from sklearn.datasets import load_diabetes

        patients = load_diabetes(scaled=False)
        table = ParsedTable.from_numbers(patients.data, patients.feature_names)
        return Examples(table, patients.target)


class Boston(DataModule):
    """House prices in 506 districts, in $1,000s (Harrison and Rubinfeld 1978).

    One column is derived from race. Use the data set only to reproduce published results.
    """

    @override
    def read(self) -> Examples:
        from mlxtend.data import boston_housing_data

        inputs, targets = boston_housing_data()
        column_names = "CRIM ZN INDUS CHAS NOX RM AGE DIS RAD TAX PTRATIO B LSTAT"
        return Examples(ParsedTable.from_numbers(inputs, column_names.split(), "MEDV"), targets)
