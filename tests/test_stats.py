import pytest
from scipy.stats import t

from pbench.stats import student_t


@pytest.mark.parametrize("degrees", [*range(1, 12), 30, 31, 974, 975, 20_000])
def test_students_t_is_scipys(degrees):
    assert student_t(degrees) == pytest.approx(t.ppf(0.975, degrees), rel=1e-10)
