"""The warning that a table's columns give its target away."""

import numpy as np
import pandas as pd
import pytest

from tests.samples import source_of

RANDOM, ROWS = np.random.default_rng(0), 1500
TABLE = pd.DataFrame(RANDOM.normal(size=(ROWS, 4)), columns=list("abcd")).assign(
    kind=RANDOM.choice(list("pqrs"), ROWS)
)
A, B, KIND, NOISE = TABLE["a"], TABLE["b"], TABLE["kind"], RANDOM.normal(size=ROWS)
IS_RARE = RANDOM.random(ROWS) < 0.03


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        ({"y": np.exp(3 * A)}, "a"),
        ({"y": 3 * A - 2 * B + 0.01 * NOISE}, "a linear mix of a and b"),
        ({"y": 2 * A + 3 * (KIND == "q")}, "a linear mix of a and kind"),
        ({"y": 3 * A > 2 * B}, "a linear mix of a and b"),
        ({"y": KIND.isin(["p", "r"])}, "kind"),
        ({"y": A > 1, "e": -A}, "each of"),
        ({"y": IS_RARE, "refund": B.where(IS_RARE)}, "refund"),
        ({"y": A + B + 0.3 * NOISE}, None),
        ({"y": A + 0.3 * NOISE > 0}, None),
        ({"y": IS_RARE}, None),
        ({"y": np.sort(NOISE), "code": RANDOM.integers(400, size=ROWS).astype(str) + "x"}, None),
    ],
)
def test_only_columns_that_give_the_target_away_are_named(tmp_path, columns, named):
    TABLE.assign(**columns).to_csv(file := tmp_path / "t.csv", index=False)
    warnings = [text for text in source_of("csv", file, target="y").warnings if "leak" in text]
    assert [text[: len(named or "") + 1] for text in warnings] == ([f"{named} "] if named else [])
