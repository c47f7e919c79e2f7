"""The plots of `trialrun explain`."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from runner.analysis.error_analysis import Classified, Residuals
from runner.core.source import Array
from runner.utils.terminal import printable

_MOST_BARS, _MOST_CURVES, _MOST_TARGETS, _MOST_POINTS = 30, 10, 4, 3000
_LONGEST_LABEL = 40


def importance(losses: Mapping[str, Array], metric: str) -> Figure:
    """`losses` are in order, the largest first."""
    shown = dict(list(losses.items())[:_MOST_BARS])
    figure = _figure("Importance", len(shown), len(losses), "largest")
    axes = figure.subplots()
    means, spreads = ([measure(one) for one in shown.values()] for measure in (np.mean, np.std))
    axes.barh(range(len(shown)), means, xerr=spreads)
    axes.set_yticks(range(len(shown)), list(map(_label, shown)))
    axes.invert_yaxis()
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_xlabel(f"how much worse the {metric} is when the column is shuffled")
    return figure


def of_errors(errors: Classified | Residuals) -> dict[str, Figure]:
    if isinstance(errors, Residuals):
        return {"residuals": _residuals(errors)}
    return {
        "scores_by_class": _by_class(errors),
        "calibration": _calibration(errors),
        "precision_recall": _precision_recall(errors),
    }


def _figure(title: str, bars: int, among: int, which: str) -> Figure:
    figure = Figure((7, 1.6 + 0.28 * bars), layout="constrained")
    figure.suptitle(title if bars == among else f"{title}: the {bars} {which} of {among}")
    return figure


def _label(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def _worst_first(errors: Classified) -> list[int]:
    order = np.argsort(errors.counts.f_score(), kind="stable")
    return [int(index) for index in order if index in errors.curves]


def _by_class(errors: Classified) -> Figure:
    present, counts = _worst_first(errors), errors.counts
    shown = present[:_MOST_BARS]
    figure = _figure("Scores by class", len(shown), len(present), "worst")
    axes, rows = figure.subplots(), np.arange(len(shown))
    axes.barh(rows - 0.2, counts.precision[shown], 0.4, label="precision")
    axes.barh(rows + 0.2, counts.recall[shown], 0.4, label="recall")
    sizes = errors.sizes
    axes.set_yticks(rows, [f"{_label(errors.classes[i])} ({sizes[i]:,})" for i in shown])
    axes.set_xlim(0, 1)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _calibration(errors: Classified) -> Figure:
    found = errors.calibration()
    claimed, seen, sizes = np.array([list(one.values()) for one in found["bins"]]).T
    figure = Figure((5.5, 6), layout="constrained")
    figure.suptitle("Calibration")
    above, below = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    above.plot((0, 1), (0, 1), color="grey", linewidth=0.8)
    above.plot(claimed, seen, "o-")
    above.set(ylabel="how often it was true", title=f"mean gap {found['error']:.3f}")
    below.bar(claimed, sizes, 0.03)
    below.set(xlabel=f"predicted probability of {_label(found['of'])}", ylabel="examples")
    return figure


def _precision_recall(errors: Classified) -> Figure:
    curves, counts, present = errors.curves, errors.counts, _worst_first(errors)
    shown = [errors.positive] if errors.positive in curves else present[:_MOST_CURVES]
    figure = Figure((7.5, 5), layout="constrained")
    figure.suptitle("Precision and recall")
    axes = figure.subplots()
    for index in (index for index in shown if index is not None):
        curve = curves[index]
        label = f"{_label(errors.classes[index])} (AP {curve.average_precision:.2f})"
        recall, precision = np.r_[0, curve.recall], np.r_[curve.precision[0], curve.precision]
        (line,) = axes.step(recall, precision, where="pre", label=label)
        axes.plot(counts.recall[index], counts.precision[index], "o", color=line.get_color())
    worst = f"the {len(shown)} worst classes; " if 1 < len(shown) < len(present) else ""
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.set_title(f"{worst}a dot marks what the model predicts")
    figure.legend(loc="outside right center")
    return figure


def _residuals(errors: Residuals) -> Figure:
    shown = list(errors.by_target.items())[:_MOST_TARGETS]
    figure = Figure((8, 0.5 + 3.5 * len(shown)), layout="constrained")
    figure.suptitle("Residuals")
    grid = figure.subplots(len(shown), 2, squeeze=False, sharey="row", width_ratios=(3, 1))
    for (left, right), (name, (predicted, residuals)) in zip(grid, shown, strict=True):
        every = 1 + len(predicted) // _MOST_POINTS
        left.scatter(predicted[::every], residuals[::every], 8, alpha=0.5)
        left.axhline(0, color="grey", linewidth=0.8)
        left.set(xlabel=f"predicted {_label(name)}", ylabel="true less predicted")
        right.hist(residuals, 40, orientation="horizontal")
        right.set_xlabel("examples")
    return figure
