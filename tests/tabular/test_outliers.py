import numpy as np
import pytest

from surefoot.tabular.dense_encoders import NumberEncoder
from surefoot.tabular.outliers import find_outliers


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("outliers", [[999_999], [-5e4, 3e4], [1e3, 1e6, 1e9]])
def test_find_outliers_detects_isolated_values(outliers, rng):
    values = np.r_[outliers, np.nan, rng.normal(50, 3, 1000)]
    assert values[find_outliers(values).isolated].tolist() == outliers


@pytest.mark.parametrize("sentinels", [[-200], [999_999_999], [-999, -998]])
@pytest.mark.parametrize("repeat_count", [3, 400, 2000])
def test_find_outliers_detects_repeated_sentinels(sentinels, repeat_count, rng):
    values = np.r_[np.repeat(sentinels, repeat_count), rng.gamma(2, 1, 1000)]
    assert sorted(set(values[find_outliers(values).repeated])) == sentinels


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.lognormal(0, 2, 1000),
        lambda rng: rng.standard_t(2, 1000),
        lambda rng: rng.choice([1.0, 2.0, 100.0], 1000),
        lambda rng: rng.exponential(1e4, 1000) * (rng.random(1000) < 0.01),
        lambda rng: rng.normal(size=1000) + 1000 * (rng.random(1000) < 0.2),
    ],
    ids=["log-normal", "Student's t", "three values", "zero-inflated", "two modes"],
)
def test_find_outliers_accepts_heavy_tailed_and_multimodal_distributions(draw, rng):
    for _ in range(20):
        outliers = find_outliers(draw(rng))
        assert not (outliers.isolated | outliers.repeated).any()


@pytest.mark.parametrize("extreme_count", [1, 15])
def test_number_encoder_scale_is_robust_to_extreme_values(extreme_count, rng):
    regular = rng.normal(size=1000)
    encoder = NumberEncoder.fit("x", np.r_[regular, np.geomspace(1e9, 10, extreme_count)])
    assert encoder.encode_values(regular)[0].std() > 0.2
