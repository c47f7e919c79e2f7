"""Hypothesis strategies that make bad input."""

from hypothesis import strategies as st


@st.composite
def damaged(draw, content):
    """The content, cut short or with one byte changed."""
    index = draw(st.integers(0, len(content) - 1))
    if draw(st.booleans()):
        return content[:index]
    changed = content[index] ^ draw(st.integers(1, 255))
    return content[:index] + bytes([changed]) + content[index + 1 :]


def pieces(*choices, most=12):
    """Text or bytes joined from up to `most` of the choices."""
    return st.lists(st.sampled_from(choices), max_size=most).map(choices[0][:0].join)
