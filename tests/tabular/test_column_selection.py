import numpy as np
import pandas as pd
import pytest

from surefoot.data.frame import FrameData
from surefoot.data.module import ModelRequirements

pytestmark = pytest.mark.slow


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def prepare_data(frame, targets, classes=None, **options):
    data = FrameData(frame, pd.Series(np.asarray(targets), name="y"), classes, test=0, **options)
    return data.prepare_and_setup(ModelRequirements(is_bagged=True, uses_embeddings=True))


def get_encoder_kinds(data):
    return {encoder.name: encoder.kind for encoder in data.preprocessor.encoders}


def make_features(rng, row_count):
    return pd.DataFrame(rng.normal(size=(row_count, 3))).add_prefix("x")


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("sku", lambda codes: [f"SKU{code:03}" for code in codes]),
        ("sku", lambda codes: pd.Categorical([f"SKU{code:03}" for code in codes])),
        ("store_id", lambda codes: codes),
        ("zip", lambda codes: 10_000 + 37 * codes),
    ],
    ids=["text", "categorical", "named integer", "integer"],
)
def test_select_columns_makes_informative_codes_categorical(name, encode, rng):
    codes = rng.integers(60, size=1000)
    frame = make_features(rng, 1000).assign(**{name: encode(codes)})
    data = prepare_data(
        frame, 10 * frame.x0 + 2 * rng.normal(size=60)[codes] + rng.normal(size=1000)
    )
    assert get_encoder_kinds(data)[name] == "category"
    assert len(set(data.groups)) == 1000
    assert data.column_warnings == []


def test_select_columns_keeps_ordered_integers_numeric(rng):
    frame = make_features(rng, 1000).assign(age=rng.integers(20, 70, 1000))
    data = prepare_data(frame, np.sin(frame.age / 5) + 0.3 * rng.normal(size=1000))
    assert get_encoder_kinds(data)["age"] == "number"


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(
    ("effect", "is_used"),
    [
        (lambda frame: frame.dose / 50, True),
        (lambda frame: 2 * np.sin(frame.dose / 8), True),
        (lambda frame: frame.dose * frame.x1 / 20, True),
        (lambda frame: 0, False),
    ],
    ids=["linear", "periodic", "interaction", "none"],
)
def test_select_columns_keeps_counter_only_if_informative(effect, is_used, is_shuffled, rng):
    frame = make_features(rng, 200).assign(dose=np.arange(200))
    targets = 3 * frame.x0 + effect(frame) + rng.normal(size=200)
    order = rng.permutation(200) if is_shuffled else np.arange(200)
    data = prepare_data(frame.iloc[order], targets.iloc[order])
    assert ("dose" in get_encoder_kinds(data)) == is_used
    assert any("'dose' (id)" in warning for warning in data.column_warnings) != is_used


def test_select_columns_drops_row_id_of_table_sorted_by_target(rng):
    frame = make_features(rng, 150).assign(Id=np.arange(150))
    assert "Id" not in get_encoder_kinds(prepare_data(frame, np.repeat([0, 1, 2], 50), list("abc")))


@pytest.mark.parametrize(
    ("alphabet", "motifs"),
    [("东西今天收到了朋友孩子", ["质量很好", "非常失望"]), ("ACGT", ["TATAAA", "GGCCGG"])],
    ids=["Chinese", "DNA"],
)
def test_select_columns_keeps_unspaced_text_only_if_informative(alphabet, motifs, rng):
    labels = rng.integers(2, size=400)
    fillers = ["".join(row) for row in rng.choice(list(alphabet), (400, 12))]
    texts = [
        text[:6] + motifs[label] + text[6:] for text, label in zip(fillers, labels, strict=True)
    ]
    tokens = [f"{value:x}" for value in rng.integers(2**40, 2**41, 400)]
    data = prepare_data(make_features(rng, 400).assign(text=texts, token=tokens), labels, [0, 1])
    assert get_encoder_kinds(data)["text"] == "text"
    assert "token" not in get_encoder_kinds(data)


@pytest.mark.parametrize(("name", "visit_count"), [("ref", 5), ("ref", 15), ("patient", 60)])
def test_repeated_customer_id_becomes_group_instead_of_feature(name, visit_count, rng):
    customers = rng.integers(100, size=100 * visit_count)
    frame = make_features(rng, 100).iloc[customers] + 0.2 * rng.normal(size=(len(customers), 3))
    frame[name] = [f"C{customer:04}" for customer in customers]
    data = prepare_data(
        frame, rng.normal(size=100)[customers] + 0.2 * rng.normal(size=len(customers))
    )
    assert data.groups.tolist() == pd.factorize(customers)[0].tolist()
    assert name not in get_encoder_kinds(data)
    assert f"Rows that share a value of column {name!r}" in data.column_warnings[0]


def test_select_columns_ignores_held_out_targets(rng):
    frame = make_features(rng, 600).assign(dose=np.arange(600))
    targets = rng.normal(size=600)
    held_out = prepare_data(frame, targets, calibration=0.5, folds=0).splits.calibration
    targets[held_out] += held_out / 100
    assert "dose" not in get_encoder_kinds(prepare_data(frame, targets, calibration=0.5, folds=0))


def test_select_columns_drops_names_repeated_only_by_duplicates(rng):
    names = ["".join(letters) for letters in rng.choice(list("abcdefgh"), (300, 8))]
    indices = np.repeat(np.arange(300), 4)
    frame = make_features(rng, 300).assign(surname=names).iloc[indices]
    assert "surname" not in get_encoder_kinds(prepare_data(frame, rng.normal(size=300)[indices]))


def test_high_cardinality_encoder_allows_unseen_categories_despite_duplicates(rng):
    indices = np.repeat(np.arange(1000), 4)
    frame = make_features(rng, 1000).assign(title=[f"job {index}" for index in rng.zipf(1.4, 1000)])
    data = prepare_data(frame.iloc[indices], rng.normal(size=1000)[indices])
    assert not any("title" in warning for warning in data.input_warnings)
