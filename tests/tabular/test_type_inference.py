import uuid

import pandas as pd
import pytest

from surefoot.tabular.identifiers import classify_identifier
from surefoot.tabular.type_inference import infer_column_type

REPEATED_IDS = [7 * i % 60 for i in range(200)]

COLUMNS_BY_TYPE = {
    "id": {
        "CustomerID": REPEATED_IDS,
        "subject": REPEATED_IDS,
        "user no": REPEATED_IDS,
        "Id": range(30),
        "serial number": [f"X{i}" for i in range(30)],
        "mail": [f"{'a' * i}@example.org" for i in REPEATED_IDS],
    },
    "counter": {"n": range(30), "year": range(1960, 2020), "dose": [7 * i % 30 for i in range(30)]},
    "integer": {"store_id": [i % 40 for i in range(2000)]},
    "code": {
        "who": [f"C{i:04}" for i in REPEATED_IDS],
        "token": [str(uuid.uuid5(uuid.NAMESPACE_OID, str(i))) for i in REPEATED_IDS],
        "ticket": [f"PC {37 * i}" if i % 10 == 0 else str(37 * i) for i in range(1, 200)],
    },
    "number": {
        "acid": REPEATED_IDS,
        "store_id": [1, 2, 3] * 50,
        "ID (mm)": [i / 7 for i in REPEATED_IDS],
        "referrer_id": [0] * 200 + REPEATED_IDS,
        "price": [f"₹{i}" for i in REPEATED_IDS],
        "hour": [f"{i % 24}:{i + 10}" for i in REPEATED_IDS],
        "with a typo": [*REPEATED_IDS, "l2"],
        "with a word that repeats": [i / 7 for i in REPEATED_IDS] + ["pending"] * 90,
    },
    "date": {"month": ["January 2015", "February 2015"], "day": ["Mon, 3 Feb 2020", "4 Feb 2020"]},
    "category": {
        "Has ID": ["yes", "no"] * 50,
        "garage": ["None", "NA", "small"],
        "flag": [True, False],
        "genotype": ["AA", "Aa", "aa"],
        "dependents": ["0", "1", "2", "3+"] * 9,
        "years": [*map(str, range(15)), "15+"] * 9,
        "height": [f"{5 + i % 2}'{i % 12}" for i in REPEATED_IDS],
        "shop": [f"shop {i}" for i in REPEATED_IDS],
        "answer": [f"I agree with statement {i}" for i in REPEATED_IDS],
        "sku": [f"SKU{i % 60:03}" for i in range(1000)],
        "region": ["001", "002", "010"] * 9,
    },
    "free text": {
        "note": [f"it was a day of {i} halves" for i in range(30)],
        "without spaces": [f"这个商品的质量很好{chr(0x4E00 + i)}" for i in range(30)],
        "repeated": [f"it was a long day of {i} halves and more" for i in range(150)] * 4,
    },
    "empty or constant": {
        "site": ["a", "a "],
        "island": ["Anvers"] * 9 + ["ANVERS"],
        "town": ["Zürich"] * 9 + ["Zu\u0308rich"],
        "empty": ["", ""],
    },
}


@pytest.mark.parametrize(
    ("expected_type", "name"),
    [(column_type, name) for column_type, columns in COLUMNS_BY_TYPE.items() for name in columns],
)
def test_type_inference_returns_identifier_or_column_type(expected_type, name):
    frame = pd.DataFrame({name: COLUMNS_BY_TYPE[expected_type][name]}).astype(str)
    column_type = infer_column_type(frame[name])
    identifier_type = classify_identifier(frame, name, column_type)
    assert (identifier_type or column_type) == expected_type
