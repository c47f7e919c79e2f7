"""Finding secrets in text and in Python source, by the name that they are given or their form."""

import ast
import itertools
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

Span = tuple[int, int]
Kind = Literal["password", "token", "vague"]

SHORTEST_SECRET = 6

# A tokenizer's special tokens are settings, not secrets.
_SPECIAL = (
    "pad|padding|unk|unknown|oov|mask|blank|empty|null|missing|bos|sos|start|begin|go|eos|eot|eod|"
    "end|stop|cls|class|sep|separator|split|delimiter|newline|special|reserved|placeholder|prefix|"
    "suffix|prompt|first|last|per"
)
_KEY_OF = "api|access|secret|private|account|auth|app|license|encryption|signing|subscription"
_PASS_OF = "db|database|sql|pg|postgres|redis|mongo|smtp|mail|ftp|ssh|proxy|user|admin|root|login"
_VARIANT = r"(?:[_-]?\d+|[_-](?:prod|production|dev|test|staging|live|old|new|value|base|for_\w+))?"
_NAMES: dict[Kind, re.Pattern[str]] = {
    "password": re.compile(
        r"(?:passwords?|passwd|pass_?phrase|secrets?|credentials?|authorization|access_key_id|"
        rf"(?:{_KEY_OF})_?keys?|(?:{_PASS_OF})_?(?:pass|pwd?)|(?<![a-z])pwd){_VARIANT}$"
    ),
    "token": re.compile(rf"^(?!(?:.*_)?(?:{_SPECIAL})_token$).*(?:token|hash_?salt){_VARIANT}$"),
    "vague": re.compile(  # A link to a saved view in MLflow has a `viewStateShareKey`.
        r"(?<![a-z])(?<!view_state_share_)(?:key|pass|pw|auth|creds|pat|cookie|bearer|salt)"
        rf"{_VARIANT}$"
    ),
}
# With the keyword earlier in a name, these endings say that the value only describes a secret.
_DESCRIBING = re.compile(
    r"_(?:file|path|dir|url|uri|env|var|name|type|ids?|col|column|field|header|label|prompt|regex|"
    r"pattern|format|model|len|length|size|dim|count|strength|policy|required)s?$"
)
_EARLIER_IN_NAME: dict[Kind, re.Pattern[str]] = {
    "password": re.compile(r"^(?:password|passwd|pass_?phrase)_[a-z]+$"),
    "vague": re.compile(rf"(?<![a-z])(?:password|passwd|secret|token|(?:{_KEY_OF})_?key)_"),
}
_BRACKETED = re.compile(r"<[^<>]*>|\[[A-Z_]+\]")
_RANDOM = re.compile(
    r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z\d]{12})\S+|(?=.*\d)(?=.*[!@#$])[\w!@#$%&*+.-]{8,}"
)
_MODEL_NAME = re.compile(r"[a-z_]+\d+[a-z_]+")  # Such as densenet121features.
# What code has in a secret's place: a template's field, or the name of a variable, file or dtype.
_STAND_IN = re.compile(
    r"\{.*\}.*|%(\(\w+\))?s\W*|\$[{(].*|\$[A-Z_]+|\*+|[A-Z]+(_[A-Z]+)+|.*\.(json|ya?ml|txt|pem|ini)"
    r"|(u?int|b?float)(8|16|32|64)|string|object|category"
)
# Without quotes, it may also be a call, a variable of the shell, or a field that is cut short.
_EXPRESSION = re.compile(r"\{.*|%[s(].*|\$[A-Z_]+\b.*|[\w.]+[(\[].*")
_WORDS = re.compile(r"[`(]*[A-Za-z][a-z_.]*[`).,:;]*")

_QUOTED = r"""(?:"[^"\n]*"|'[^'\n]*')"""
_KEYWORD = "pass|pw|secret|cred|auth|key|token|pat|cookie|bearer|salt"
_NAME = rf"(?<![\w-])(?=[\w-]*?(?:{_KEYWORD}))([\w-]+)"
_VALUE = rf"""(?=({_QUOTED}|(?:Bearer |Basic |Token )?[^\s'"]+))"""
_PAIRS = (
    re.compile(
        rf"""{_NAME}\\?["']?\]?(?:: ?str ?= ?|[ \t]*=[ \t]*(?!=)|:[ \t]*){_VALUE}""", re.IGNORECASE
    ),
    re.compile(rf"(?<!\S)(?=--){_NAME} (?!-){_VALUE}", re.IGNORECASE),
    re.compile(rf"<{_NAME}>(?=([^<\n]+)</)", re.IGNORECASE),
)
# In a web address, digits and a slash after the colon are a port and a path.
_URL_PASSWORD = re.compile(
    r"(?!https?://[^\s/:]*:\d+/)(?<![\w+])[\w+]+://[^\s/:]*:(?!\$\{)(\S+)(?=@)"
)
_FORMS = (
    _URL_PASSWORD,
    re.compile(r"https?://([^\s/:@]+)(?=@[^\s@]*(?!\S))"),
    re.compile(r"(?<![\w/.:-])\w+/([^\s/@'\"]+)@(?://)?[\w.-]+:\d+[/:]\w"),  # Oracle's form.
    re.compile(r"[?&][\w-]*(?:sig|signature)=([^\s&'\"]+)", re.IGNORECASE),
    re.compile(r"\bBearer ((?=\S*\d)[\w.~+/=-]{12,})"),
    re.compile(r"(?:\bcurl\b.* -u ?|--user[ =])[^\s:]+:([^\s'\"]+)"),
    re.compile(r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"),
    re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.+?)(?:-----END|\Z)", re.DOTALL),
    re.compile(
        r"(?<![\w-])((?:AKIA|ASIA)[A-Z\d]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
        r"|(?:gh[pousr]|hf|npm|gsk|r8|[sr]k_live|[sr]k_test)_[A-Za-z\d]{20,}|dapi[a-f\d]{32}"
        r"|(?:github_pat_|glpat-|xox[abeprs]-|sk-|pypi-|ya29\.|SG\.)(?=[\w.-]*\d)[\w.-]{20,})"
    ),
)
SECRET_FILE_NAME = re.compile(
    r"\.(env|pem|key|p12|pfx|jks|keystore|gpg|asc|ppk)\b|secret|credential|passw|kaggle\.json"
    r"|(?<![a-z])(token|(api_?)?keys?|auth|id_(rsa|dsa|ecdsa|ed25519))(?![a-z])",
    re.IGNORECASE,
)
_COMMENT_OR_STRING = re.compile(
    r"""#([^\n]*)|('{3}|"{3})((?:\\.|[^\\])*?)\2|(['"])((?:\\.|[^\\\n])*?)\4""", re.DOTALL
)
_MAY_NAME_A_SECRET = re.compile(rf"(?!path|pattern|patch)(?:{_KEYWORD}|login)")
_LEAVES = (ast.Name, ast.Constant, ast.Attribute, ast.expr_context)  # Most nodes, and bind nothing.
_LOOKUPS = ("get", "getenv", "setdefault", "putenv", "add_argument", "option")
_SETTER = re.compile(r"get|getenv|option|config|(set|put|add|with).*")


@lru_cache(4096)
def kind_of_name(name: str) -> Kind | None:
    """What a name suggests. A `vague` one, such as `key`, holds a secret only if that looks it."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    patterns = list(_NAMES.items())
    if not _DESCRIBING.search(words):
        patterns += _EARLIER_IN_NAME.items()
    return next((kind for kind, pattern in patterns if pattern.search(words)), None)


def is_secret(name: str, value: str, *, is_code: bool = False) -> bool:
    """Code is judged more narrowly than settings, since it has many uses for a word like token."""
    if not (kind := kind_of_name(name)) or not value or value.startswith("${"):
        return False
    if is_code and _STAND_IN.fullmatch(value):
        return False
    if kind == "vague":
        return bool(_RANDOM.fullmatch(value)) and not _MODEL_NAME.fullmatch(value)
    if kind == "password":
        return not (is_code and kind_of_name(value) and _WORDS.fullmatch(value) and "_" in value)
    if _BRACKETED.fullmatch(value) or re.fullmatch(r"-?[\d.e+-]{1,15}\W*", value):
        return False
    is_word = len(value) < 8 or (len(value) < 12 and _WORDS.fullmatch(value))
    return not (is_code and is_word)


def in_text(text: str, *, is_code: bool = False) -> Iterator[Span]:
    """With `is_code`, the text is a comment or a string, where prose and templates are common."""
    for pattern in _FORMS:
        for found in pattern.finditer(text):
            if not (is_code and re.fullmatch(r"\{.*\}|%s|\$\w+|<\w+>", found[1])):
                yield found.span(1)
    if not _MAY_NAME_A_SECRET.search(text.lower()):
        return
    for pattern in _PAIRS:
        for found in pattern.finditer(text):
            value = found[2].strip("'\"")
            is_bare = value == found[2]
            is_prose = not found[0].endswith("=") and _WORDS.fullmatch(value)
            if is_code and is_bare and (is_prose or _EXPRESSION.fullmatch(value)):
                continue
            if is_code and value in ("None", "True", "False", "Bearer", "\\"):
                continue
            if is_secret(found[1], value, is_code=is_code):
                yield found.span(2)


def _comments_and_strings(source: str) -> Iterator[Span]:
    """Their insides. The source need not be whole or valid."""
    for found in _COMMENT_OR_STRING.finditer(source):
        yield found.span(found.lastindex or 0)


def in_python(source: str) -> Iterator[Span]:
    texts = list(_comments_and_strings(source))
    for start, end in texts:
        inside = in_text(source[start:end], is_code=True)
        yield from ((start + first, start + last) for first, last in inside)
    for start, end in _named_literals(source):
        yield from (span for span in texts if start <= span[0] < span[1] <= end)


def _named_literals(source: str) -> Iterator[Span]:
    if not _MAY_NAME_A_SECRET.search(source.lower()):  # Parsing takes far longer than this.
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError):  # A diff, or a notebook's cell.
        for found in _PAIRS[0].finditer(source):
            if found[2][0] in "'\"" and is_secret(found[1], found[2][1:-1], is_code=True):
                yield found.span(2)
        return
    starts = [int(source.startswith("\ufeff"))]
    starts += [found.end() for found in re.finditer(r"\r\n?|\n", source)]

    def offset(line: int, column: int) -> int:
        start = starts[line - 1]  # A column counts bytes.
        return start + len(source[start : start + column].encode()[:column].decode())

    for node in ast.walk(module):
        if isinstance(node, _LEAVES):
            continue
        for name, value in _bindings(node):
            if not kind_of_name(name):
                continue
            for literal in _literals(value):
                text = literal.value
                text = text.decode("latin-1") if isinstance(text, bytes) else text
                if isinstance(text, str) and is_secret(name, text, is_code=True):
                    end = offset(literal.end_lineno or 1, literal.end_col_offset or 0)
                    yield offset(literal.lineno, literal.col_offset), end


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    """Each name that this node gives to a value."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            yield from zip(map(_name_of, names), values, strict=False)
        case ast.Assign(targets=names, value=value):
            yield from ((_name_of(name), value) for name in names)
        case ast.AnnAssign() | ast.NamedExpr():
            yield _name_of(node.target), node.value
        case ast.keyword(arg="auth", value=ast.Tuple(elts=[_, value])):
            yield "password", value
        case ast.keyword(arg=str(name), value=value):
            yield name, value
        case ast.Dict(keys=keys, values=values):
            yield from zip(map(_name_of, keys), values, strict=True)
        case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq()], comparators=[value]):
            yield _name_of(left), value
        case ast.arguments():
            named = [*node.posonlyargs, *node.args][::-1]
            yield from zip((arg.arg for arg in named), node.defaults[::-1], strict=False)
            yield from zip((arg.arg for arg in node.kwonlyargs), node.kw_defaults, strict=True)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            yield from _neighbours(items, are_pairs=False)
        case ast.Call(func=function, args=[first, *rest], keywords=keywords):
            called = _name_of(function)
            if not (called in ("add_argument", "option") and _name_of(first).startswith("-")):
                yield from _neighbours([first, *rest], are_pairs=bool(_SETTER.fullmatch(called)))
            if called in _LOOKUPS:
                defaults = [each.value for each in keywords if each.arg in ("default", "fallback")]
                yield from itertools.product(map(_name_of, [first, *rest]), defaults)
            elif called == "login" or called.endswith(("BasicAuth", "DigestAuth")):
                yield ("password", rest[0]) if rest else ("token", first)


def _neighbours(items: list[ast.expr], *, are_pairs: bool) -> Iterator[tuple[str, ast.AST]]:
    """Each string that may name the next item. Among columns, say, that must look like a secret."""
    for label, value in itertools.pairwise(items):
        name = _name_of(label)
        if isinstance(label, ast.Constant) and kind_of_name(name):
            is_flag = name.startswith("--") and not _name_of(value).startswith("-")
            yield name if are_pairs or is_flag else "key", value


def _name_of(node: ast.AST | None) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(slice=ast.Constant() as index):
            return _name_of(index)
    return ""


def _literals(node: ast.AST | None) -> Iterator[ast.Constant]:
    """The constants that an expression may come to, or be made of."""
    parts: list[ast.expr] = []
    match node:
        case ast.Constant():
            yield node
        case ast.BoolOp(values=values) | ast.List(elts=values) | ast.Tuple(elts=values):
            parts = values
        case ast.Dict(values=values) | ast.Set(elts=values):
            parts = values
        case ast.IfExp(body=one, orelse=other) | ast.BinOp(left=one, op=ast.Add(), right=other):
            parts = [one, other]
        case ast.Call(func=function, args=arguments) if _name_of(function) in _LOOKUPS:
            parts = arguments[1:2]
        case ast.Call(func=function, args=[only]) if _name_of(function) in (
            "SecretStr",
            "b64decode",
        ):
            parts = [only]
        case ast.Call(func=ast.Attribute(value=text, attr="encode" | "strip")):
            parts = [text]
    for part in parts:
        if not (isinstance(part, ast.Constant) and part.value in ("Bearer ", "Basic ", "Token ")):
            yield from _literals(part)
