"""What must hold for any override and any YAML file."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from runner.config.overrides import parse_overrides, spell
from runner.config.tree import from_yaml, to_yaml
from runner.errors import ConfigError
from runner.store.formats import with_checksum, without_checksum
from tests.strategies import pieces

KEYS = st.sampled_from(["a", "rate", "a_b", "on", "null_"])
WORDS = st.sampled_from(["null", "1e3", "true", "no", "010", "1_0", ".5", "inf", "a,b", "\\", "~"])
TEXT = WORDS | st.text(max_size=12).filter(lambda text: "${" not in text and text != "???")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@given(VALUES)
def test_a_value_as_it_is_spelt_is_read_back(value):
    (override,) = parse_overrides([f"+model.x={spell(value)}"])
    assert repr(override.value) == repr(value)


@given(
    st.sampled_from(["seed=", "data.path=", "id=", "+a.b=", "~", ""]),
    pieces(
        *"[]{}(),:='\"\\ -1e.a", "range(", "interval(", "tag(log,", "int(", "glob(", "nan", "${"
    ),
    st.booleans(),
)
@example("seed=", "range(1,9,0)", True)
@example("seed=", "interval(a,b)", True)
@example("seed=", "shuffle(range(3))", True)
@example("seed=", "range(0,1e308,1e-308)", True)
def test_any_word_is_an_override_or_is_refused_as_typed(start, rest, sweeping):
    try:
        (override,) = parse_overrides([start + rest], sweeping=sweeping)
    except ConfigError as error:
        assert start + rest in str(error)  # noqa: PT017
    else:
        assert str(override) == start + rest


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_a_stored_config_is_the_same_to_us_and_to_hydra(tree):
    text = with_checksum(to_yaml(tree))
    assert repr(from_yaml(without_checksum(text))) == repr(tree)
    assert repr(OmegaConf.to_container(OmegaConf.create(text))) == repr(tree)


@pytest.fixture(scope="module")
def users_yaml(tmp_path_factory):
    from runner.config.user_yaml import UserYaml

    folder = tmp_path_factory.mktemp("conf")
    return folder / "mine.yaml", UserYaml("user", f"user://{folder}")


@given(pieces(*(bytes([each]) for each in b"a1:-[]{}&*!#'\"|\t\n \r\0\xff"), b": ", b"\xff\xfe"))
@example(b"a: !!python/name:os.system")
@example(b"1")
@example(b"a: *b")
@example(b"a: 1\na: 2")
@example(b"# @package")
def test_any_yaml_is_read_or_is_refused_by_name(users_yaml, content):
    file, source = users_yaml
    file.write_bytes(content)
    try:
        assert OmegaConf.is_config(source.load_config("mine").config)
    except ConfigError as error:
        assert "mine.yaml" in str(error)  # noqa: PT017
