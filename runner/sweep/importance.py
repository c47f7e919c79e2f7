"""How much each swept setting matters to the objective."""

import warnings

from runner.config.dimensions import Choice
from runner.config.overrides import spell
from runner.sweep.trial_table import Ledger

_FEWEST_CONFIGS = 4


def importances(ledger: Ledger) -> dict[str, float]:
    """Shares that sum to 1, by Optuna's PED-ANOVA. Empty where there is too little to compare."""
    scored = [each for each in ledger.candidates.values() if each.mean() is not None]
    seen = {
        key: list(
            {
                spell(each.point[key]): each.point[key] for each in scored if key in each.point
            }.values()
        )
        for key in ledger.plan.varied
    }
    keys = [key for key, values in seen.items() if len(values) > 1]
    if len(keys) == 1:
        return {keys[0]: 1.0}
    if len(scored) < _FEWEST_CONFIGS or not keys:
        return {}
    import optuna

    from runner.sweep.search import distribution_of, new_study, to_optuna

    # A grid's values may have changed since it began, so it goes by those that were tried.
    is_grid = ledger.plan.bases[0]["sweep"]["method"] == "grid"
    dimensions = {
        key: Choice(seen[key]) if is_grid else ledger.plan.axes[key].dimension for key in keys
    }
    distributions = {key: distribution_of(dimension) for key, dimension in dimensions.items()}
    study = new_study([ledger.objectives[0]], sampler=optuna.samplers.RandomSampler())
    for candidate in scored:
        point = {key: value for key, value in candidate.point.items() if key in keys}
        study.add_trial(
            optuna.create_trial(
                params={key: to_optuna(dimensions[key], value) for key, value in point.items()},
                distributions={key: distributions[key] for key in point},
                value=candidate.mean(),
            )
        )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(
            target_quantile=max(0.2, 2 / len(scored))
        )
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
