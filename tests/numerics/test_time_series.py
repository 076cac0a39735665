from lightning_nanwatch.numerics.time_series import Baseline, Forecast, Outliers, forecast


def test_a_baseline_measures_in_robust_sigmas():
    baseline = Baseline([1.0, 1.1, 0.9] * 5)
    assert round(baseline.sigmas(1.1)) == 1
    assert round(baseline.sigmas(4.0)) == 20


def test_outliers_that_last_become_the_new_level():
    outliers = Outliers(sigma=6, longest=2)
    assert [outliers.add({"loss": value}) for value in [1.0] * 12 + [9.0] * 4][-4:] == ["loss", "loss", None, None]


def test_a_steady_fall_of_the_headroom_is_extrapolated():
    assert forecast([0, 10, 20, 30], [9.0, 8.0, 7.0, 6.0]) == Forecast(headroom=6.0, steps_left=60.0)


def test_a_fall_that_levels_off_gives_no_forecast():
    assert forecast([0, 10, 20, 30], [9.0, 7.0, 6.2, 6.0]) is None
