import io

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from matplotlib.figure import Figure

from gp_deker import GradientFlow, NTKernel
from gp_deker.estimators import InfiniteWidthClassifier
from gp_deker.plotting import plot_bands, plot_effect, plot_losses, plot_relevances, plot_reliability

from .estimators.support import quick
from .support import GP


@pytest.fixture
def flow():
    return GradientFlow(GP(torch.randn(5, 1), torch.randn(5), NTKernel()))


def test_bands_show_the_distribution_in_order(flow):
    x, axes = torch.tensor([1.0, -1, 0]), Figure().subplots(1, 2)
    result, ensemble = flow(x, torch.tensor([0.0, 5])), torch.randn(2, 4, 3)
    assert plot_bands(x, result, ensemble=ensemble, titles=["a", "b"], axes=axes) == list(axes)
    *members, mean = axes[1].lines
    np.testing.assert_allclose(mean.get_xydata(), torch.stack([x, result.mean[1].detach()], -1)[[1, 2, 0]])
    np.testing.assert_allclose([line.get_ydata() for line in members], ensemble[1][:, [1, 2, 0]])
    top = axes[1].collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx((result.mean + 1.96 * result.stddev)[1].max().item())
    with pytest.raises(ValueError, match="2 times"):
        plot_bands(x, result, axes=axes[0])
    with pytest.raises(ValueError, match="m positions"):
        plot_bands(x[:2], result)
    with pytest.raises(ValueError, match="2 x members x 3"):
        plot_bands(x, result, ensemble=ensemble[:1])


def test_loss_curves(flow):
    times, held_out, ax = torch.logspace(-1, 2, 5), (torch.randn(3, 1), torch.randn(3)), Figure().subplots()
    assert plot_losses(flow, times, held_out=held_out, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), flow.train_loss(times).detach())
    np.testing.assert_allclose(ax.lines[1].get_ydata(), flow.test_loss(*held_out, times).detach())


LIFT = {"clay": 0.0, "loam": 2.0, "sand": -1.0}


@pytest.fixture(scope="module")
def field():
    """An additive target, so that each column's effect is its own term."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {"junk": rng.normal(size=150), "rain": rng.uniform(-2, 2, 150), "soil": rng.choice(list(LIFT), 150)}
    )
    x.index = rng.permutation(150)
    y = x["rain"].abs() + x["soil"].map(LIFT) + 0.05 * rng.normal(size=150)
    x.loc[3, "junk"] = np.nan
    return x, y, quick().fit(x, y)


def test_relevances_are_drawn_in_order(field):
    regressor = field[-1]
    ax = plot_relevances(regressor, top=2, ax=Figure().subplots())
    drawn = {label.get_text(): bar.get_width() for label, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)}
    assert drawn == {name: regressor.relevances_[name] for name in ("rain", "soil")}
    assert list(drawn.values()) == sorted(drawn.values())


@pytest.mark.parametrize("kind", ["pandas", "polars", "array"])
def test_the_effect_of_a_column_is_its_term(field, kind):
    x, y, regressor = field
    rain, soil, junk = "rain", "soil", "junk"
    if kind == "polars":
        x = pl.DataFrame(x.to_dict("list"))
    elif kind == "array":
        x, (junk, rain, soil) = x.to_numpy(), range(3)
        regressor = quick().fit(x, y)
    curve, levels, flat = (plot_effect(regressor, x, name, ax=Figure().subplots()) for name in (rain, soil, junk))
    across, effect = curve.lines[0].get_data()
    assert np.ptp(across) > 3.5
    assert np.ptp(effect - np.abs(across)) < 0.15
    assert [label.get_text() for label in levels.get_xticklabels()] == list(LIFT)
    assert np.ptp(levels.lines[0].get_ydata() - np.array(list(LIFT.values()))) < 0.1
    assert np.ptp(flat.lines[0].get_ydata()) < 0.1


def test_the_band_is_that_of_the_average_over_rows(field):
    x, _, regressor = field
    ax = plot_effect(regressor, x[:20], "rain", level=0.9, ax=Figure().subplots())
    corners = ax.collections[0].get_paths()[0].vertices
    drawn = corners[corners[:, 0] == x["rain"][:20].min(), 1]
    draws = regressor.sample_y(x[:20].assign(rain=x["rain"][:20].min()), 20_000, include_noise=False).mean(0)
    np.testing.assert_allclose([drawn.min(), drawn.max()], np.quantile(draws, [0.05, 0.95]), atol=0.06 * draws.std())


def test_a_classifiers_plots(field):
    x, y, _ = field
    labels = np.where(y > y.median(), "$high$", "_low")
    classifier, axes = InfiniteWidthClassifier().fit(x, labels), Figure().subplots(4)
    bars = plot_relevances(classifier, ax=axes[0]).patches
    assert [bar.get_width() for bar in bars] == sorted(classifier.relevances_.values())
    for ax, name in zip(axes[1:], ("rain", "soil"), strict=False):
        high, low = (line.get_ydata() for line in plot_effect(classifier, x[:40], name, ax=ax).lines)
        np.testing.assert_allclose(high + low, 1)
        assert high[0] == pytest.approx(
            classifier.predict_proba(x[:40].assign(**{name: x[name][:40].min()}))[:, 0].mean()
        )
        assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$high$", "_low"]

    chances = np.repeat([[0.6, 0.4], [0.1, 0.9]], 40, axis=0)
    curve = plot_reliability(chances, ["a"] * 80, classes=["a", "b"], ax=axes[3]).lines[1]
    np.testing.assert_allclose(curve.get_xydata(), np.repeat([[0.6, 1], [0.9, 0]], 4, axis=0))
    with pytest.raises(ValueError, match="classifier's classes_"):
        plot_reliability(chances, [0] * 80, classes=["a", "b"], ax=axes[3])


def test_column_plots_name_what_is_wrong(field):
    x, y, regressor = field
    with pytest.raises(ValueError, match=r"no column 'Rain'.*'rain'"):
        plot_effect(regressor, x, "Rain")
    with pytest.raises(ValueError, match="not fitted"):
        plot_relevances(quick())
    with pytest.raises(ValueError, match="one of its estimators_"):
        plot_relevances(quick().fit(x[:20], np.column_stack([y, -y])[:20]))


@pytest.mark.parametrize("text", ["$$", "cost_$_per_$", r"$\alpha$"])
def test_names_and_levels_are_drawn_as_written(field, flow, text):
    x, y, _ = field
    x = x.replace({"soil": {"clay": text}}).rename(columns={"soil": text})
    regressor, figure, line = quick().fit(x, y), Figure(), torch.randn(4, 1)
    axes = figure.subplots(4)
    plot_relevances(regressor, ax=axes[0])
    plot_effect(regressor, x, text, ax=axes[1])
    plot_reliability(regressor.predict(x, return_std=True), y.to_numpy(), label=text, ax=axes[2])
    plot_bands(line[:, 0], flow(line, 1.0), titles=[text], label=text, axes=axes[3])
    axes[3].legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture := io.StringIO(), format="svg")
    assert picture.getvalue().count(f">{text}</text>") == 6
