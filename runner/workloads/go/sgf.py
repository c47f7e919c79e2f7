"""From SGF to the positions of a game's main line."""

import codecs
import importlib
import itertools
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.errors import ConfigError, DataError

Array = NDArray[Any]

HISTORY = 8
PLANES = 2 * HISTORY + 1
DEEPEST_NESTING = 5000
LARGEST_FILE = 256 << 20

_DEFAULT_SIZE = 19
_CHARSET = re.compile(rb"CA\s*\[([\w.-]+)\]")
_SIZE = re.compile(rb"SZ\s*\[\s*(\d{1,2})\s*\]")
_A_ROOT = re.compile(rb"\(\s*;\s*(?:GM|FF|SZ|CA|AP)\s*\[")
_ONLY_DEEPER = re.compile(rb"(?:[^()]*+\(){%d}" % (DEEPEST_NESTING + 1))
_DEEPER_BY = {("D", b"("): 1, ("D", b")"): -1}
_TOO_DEEP = f"its variations nest deeper than {DEEPEST_NESTING:,}"
_TIES = ("0", "DRAW", "JIGO")


class Game(NamedTuple):
    positions: Array
    """The position before each move, and after the last."""
    moves: list[int]
    outcome: float
    """1 if Black won, -1 if White did, else 0."""
    has_result: bool


def sizes_in(content: bytes) -> list[int]:
    """The board sizes in a file, found without parsing it."""
    return list(map(int, _SIZE.findall(_as_utf8(content)))) or [_DEFAULT_SIZE]


def games(content: bytes, size: int) -> Iterator[Game | str]:
    """Each game in a file, or why it cannot be used."""
    grammar = _sgfmill("sgf_grammar")
    content, start = _as_utf8(content), 0
    while True:
        if _ONLY_DEEPER.match(content, start):  # Its tokens would take 100 times its size.
            yield _TOO_DEEP
            if not (found := _A_ROOT.search(content, start + DEEPEST_NESTING)):
                return
            start = found.start()
            continue
        tokens, end = grammar.tokenise(content, start)
        if not tokens:
            if start == 0:
                yield "it holds no SGF"
            return
        depths = list(itertools.accumulate(_DEEPER_BY.get(token, 0) for token in tokens))
        try:
            if max(depths) > DEEPEST_NESTING:
                raise ValueError(_TOO_DEEP)
            if depths[-1]:
                raise ValueError("it is cut short or damaged")
            yield _play_game(grammar.parse_sgf_game(content[start:end]), size)
        except ValueError as error:
            yield str(error) or "it has a value that cannot be read"
        if depths[-1]:  # What follows may be its variations, which are not games.
            found = _A_ROOT.search(content, end)
            end = found.start() if found else len(content)
        start = end


def final_position(content: bytes, size: int, name: object) -> Array:
    game = next(games(content, size))
    if isinstance(game, str):
        raise DataError(f"{name!s:.200} cannot be used: {game}.")
    return np.asarray(game.positions[-1])


def _as_utf8(content: bytes) -> bytes:
    """In Shift_JIS or GBK a character can end in a backslash, which would swallow the next move."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace").encode()
    found = _CHARSET.search(content)
    stated = [found[1].decode()] if found else []
    # Not on a mere guess: they would take a Latin-1 letter and its bracket for one character.
    guessed = ["cp932", "gb18030"] if re.search(rb"[\x81-\xfe]\\", content) else []
    for encoding in ("utf-8", *stated, *guessed):
        with suppress(UnicodeError, LookupError):
            return content.decode(encoding).encode()
    return content


def _play_game(tree: Any, size: int) -> Game:
    game = _sgfmill("sgf").Sgf_game.from_coarse_game_tree(tree, "UTF-8")
    root = game.get_root()
    if root.has_property("GM") and root.get("GM") != 1:
        raise ValueError("it is not a game of Go")
    if game.get_size() != size:
        raise ValueError(f"its board is {game.get_size()}x{game.get_size()}, not {size}x{size}")
    board = _sgfmill("boards").Board(size)
    history = deque([_stones(board)] * HISTORY, HISTORY)
    positions, moves, black_is_next = [], list[int](), True
    for node in game.main_sequence_iter():
        if node.has_setup_stones():
            if not board.apply_setup(*node.get_setup_stones()):
                raise ValueError("its setup has stones without liberties")
            history.extend([_stones(board)] * HISTORY)
        if (colour := node.get_raw_move()[0]) is not None:
            black_is_next = colour == "b"
            positions.append(_planes(history, black_is_next))
            moves.append(_play(board, node, len(moves) + 1))
            history.appendleft(_stones(board))
            black_is_next = not black_is_next
    result = (
        root.get_raw("RE").decode(errors="replace").strip().upper()
        if root.has_property("RE")
        else ""
    )
    outcome = {"B+": 1.0, "W+": -1.0}.get(result[:2], 0.0)
    positions.append(_planes(history, black_is_next))
    return Game(np.stack(positions), moves, outcome, bool(outcome) or result in _TIES)


def _play(board: Any, node: Any, number: int) -> int:
    """Make a node's move, and return its index, counted in rows from the top left."""
    colour, raw = node.get_raw_move()
    move = f"move {number}, {colour.upper()}[{raw.decode(errors='replace'):.10}],"
    try:
        point = node.get_move()[1]
    except ValueError:
        raise ValueError(f"{move} is not on the board") from None
    if point is None:
        return int(board.side**2)
    if board.get(*point):
        raise ValueError(f"{move} is on an occupied point")
    board.play(*point, colour)
    if board.get(*point) is None:
        raise ValueError(f"{move} is suicide")
    return int((board.side - 1 - point[0]) * board.side + point[1])


def _stones(board: Any) -> Array:
    """A plane of Black's stones and one of White's. sgfmill has row 0 at the bottom."""
    return np.asarray(
        np.array(board.board[::-1], object)[..., None] == np.array(["b", "w"], object), np.uint8
    )


def _planes(history: deque[Array], black_to_move: bool) -> Array:
    boards = [board if black_to_move else board[..., ::-1] for board in history]
    return np.concatenate([*boards, np.full_like(boards[0][..., :1], black_to_move)], -1)


def _sgfmill(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"sgfmill.{module}")
    except ModuleNotFoundError as error:
        raise ConfigError(
            "sgfmill is not installed. Install it with trialrun's extra: pip install '.[go]'"
        ) from error
