"""The screen: every common spelling of a secret is masked, and ordinary code is left alone."""

import ast
import stat
from contextlib import chdir

import pytest

from runner.errors import ConfigError, DataError
from runner.store.provenance import observe_provenance
from runner.usercode import user_files
from runner.usercode.caller import leaving_no_trace
from runner.usercode.user_files import Withheld
from runner.utils.redaction import is_masked, redact_command, redact_layers, redact_values, screen

SECRET = "Zq7madeUp41xKw93Lm"
IN_CODE = [
    'API_KEY = "@"',
    'API_KEY: str = "@"',
    'API_KEY: Final[str | None] = (\n    "@"\n)',
    "db_pass='@'",
    'self.dbPassword = b"@"',
    'user, pwd = "bob", "@"',
    'TOKEN = os.getenv("TOKEN", "@")',
    'é = 1; value = os.environ.get("DB_PASSWORD", default="@")',
    'token = os.getenv("T") or "@"',
    'os.environ["HF_TOKEN"] = "@"',
    'os.environ.setdefault("WANDB_API_KEY", "@")',
    'HEADERS = {"X-Api-Key": "@"}',
    'HEADERS = {"Authorization": "Bearer " + "@"}',
    'send(header="Bearer @")',
    'connect(host="db", passwd="@")',
    'def load(path, client_secret="@"): pass',
    'parser.add_argument("--token", default="@")',
    'requests.get(url, auth=("bob", "@"))',
    'HTTPBasicAuth("bob", "@")',
    'login("@")',
    'wandb.login(key="@")',
    'OPENAI_KEY = "@"',
    'PASSWORD_PROD = """@"""',
    'CONN = "Server=db;Uid=bob;Pwd=@;"',
    'CONN = f"host={host} password=@"',
    'CONN = "AccountName=a;AccountKey=@==;"',
    'URL = "postgresql://bob:@@db/x"',
    'URL = "https://host/data.csv?api_key=@&page=1"',
    'os.system("curl -u bob:@ https://host")',
    'os.system("tool --password @")',
    '# password = "@"',
    "# the old token: @",
    'x = "ghp_@@"'.replace("@@", 2 * SECRET),
    'x = "sk-proj-@"',
    'password = "Summer(@)"',
    'password = "$E@"',
    'api_key = "abc[123]@"',
    'PASSWORD_FOR_DB = "@"',
    'PASSWORD_DB = "@"',
    'HF_TOKEN_READ = "@"',
    'subprocess.run(["mysql", "--password", "@"])',
    'reader.option("password", "@")',
    'parser.set("db", "password", "@")',
    'parser.add_argument("-p", "--password", default="@")',
    'FIELDS = [("user", "ann"), ("password", "@")]',
    'PASSWORDS = {"ann": "@"}',
    'HASH_SALT = "@"',
    'connect("ann/@@host:1521/x")',
    'x = """-----BEGIN RSA PRIVATE KEY-----\n@\n-----END RSA PRIVATE KEY-----"""',
]
IN_FILES = [
    "db_pass: @",
    "[db]\npwd = @",
    '{"x-api-key": "@"}',
    "export AWS_SECRET_ACCESS_KEY=@",
    "<password>@</password>",
    "api_key   = '@'",
]
ORDINARY = [
    'token = "the"',
    'pad_token = "<pad>"; unk_token = "UNKNOWN"; image_token = "<|image|>"',
    'tokenizer = Tokenizer(oov_token="OOV"); tokenizer_name = "bert-base-uncased"',
    'if token == "[CLS]" or next_token != "and": pass',
    'key = "val/loss"; sort_key = "created_at"; cache_key = "resnet50_v2"',
    "attention(query=q, key=k, value=v); key = jax.random.PRNGKey(0)",
    'num_passes = 3; forward_pass = "training"; bypass = "skip"; low_pass = "butter4"',
    'max_tokens = 512; token_ids = [1, 2]; vocab = {"password": 17, "token": 18}',
    'password = os.environ["DB_PASSWORD"]; api_key = None; secret = ""',
    'columns = ["password", "username"]; row.get("token", "")',
    'url = f"postgresql://{user}:{password}@{host}/db?password={password}"',
    'headers = {"Authorization": f"Bearer {token}"}',
    'def f(token):\n    """token: The token to embed.\n\n    password: the user\'s own."""',
    "# token = tokenizer.encode(text)",
    'credentials = "service-account.json"; API_KEY = "OPENAI_API_KEY"',
    'sha256 = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"',
    'revision = "607a30d783dfa663caf39e06633721c8d4cfcd7e"',
    'ALPHABET = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"',
    'print(f"loss per token: {loss:.3f}", "token=%s" % token)',
    'getpass("Password: ")',
    'dtypes = {"secret": "int64"}; run(["mysql", "--password", "--host"])',
    'click.option("--password", "password"); table.groupby("token", "sentence_number")',
    'link = "http://host/#/runs?viewStateShareKey=607a30d783dfa663caf39e0663372&a=b"',
    'output_key = "densenet121features"; token_column = "words"; password_prompt = "Again"',
    'os.system("tool --password $DB_PASSWORD"); password = "${DB_PASSWORD}"',
]


def planted(text):
    return text.replace("@", SECRET, 1).encode()


@pytest.mark.parametrize("source", IN_CODE)
def test_a_secret_in_code_is_masked_and_the_code_stays_valid(source):
    clean = screen(planted(source), "mine.py")
    assert SECRET.encode() not in clean
    assert clean.count(b"\n") == source.count("\n")
    ast.parse(clean)


@pytest.mark.parametrize("text", IN_FILES)
def test_a_secret_in_a_config_file_is_masked(text):
    assert SECRET.encode() not in screen(planted(text), "settings.txt")


@pytest.mark.parametrize("source", ORDINARY)
def test_ordinary_code_is_left_alone(source):
    assert screen(source.encode(), "mine.py").decode() == source


def test_settings_and_commands():
    secrets = {"db_pass": "abc", "conn": "Uid=a;Pwd=abc", "key": SECRET, "x": f"hf_{2 * SECRET}"}
    for key, value in redact_values(secrets).items():
        assert value != secrets[key]
        assert is_masked(key, value)
    plain = {
        "model": {"key": "user_id", "num_passes": 2, "pass": "forward", "eos_token": "END"},
        "data": {"types": {"password": "text"}},
    }
    assert redact_values(plain) == plain
    words = ["train.py", "--token", "abc", "--db-pass=abc", "--key", "loss"]
    assert redact_command(words) == ["train.py", "--token", "***", "--db-pass=***", "--key", "loss"]


def test_the_environments_secrets_are_known_under_any_name(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", SECRET)
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    assert (
        screen(f'import postgres; x = "{SECRET}"'.encode(), "a.py") == b'import postgres; x = "***"'
    )
    assert redact_values({"x": SECRET}) == {"x": "${oc.env:SERVICE_KEY}"}


def test_a_model_loses_only_what_is_surely_a_secret(monkeypatch):
    monkeypatch.setenv("SORT_KEY", "customer_id")
    kept = {"name": "customer_id", "output_key": "DenseNet121Features"}
    assert redact_layers([kept | {"api_key": SECRET}]) == [kept | {"api_key": "***"}]


def test_a_scripts_own_arguments_are_not_recorded(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "-p", "hunter22"])
    with leaving_no_trace():
        assert observe_provenance().command == "train.py"
    assert observe_provenance().command == "train.py -p hunter22"


def test_a_copy_is_no_more_readable_than_its_source(tmp_path):
    (source := tmp_path / "people.csv").touch(0o600)
    user_files.copy(source, tmp_path / "code/people.csv")
    assert stat.S_IMODE((tmp_path / "code/people.csv").stat().st_mode) == 0o600


def test_a_fetched_copy_takes_only_the_right_originals(tmp_path):
    code, here = tmp_path / "run/code", tmp_path / "here"
    code.mkdir(parents=True)
    here.mkdir()
    (here / "t.csv").write_text("a,b")
    (code / "mine.py").write_bytes(screen(source := planted('API_KEY = "@"'), "mine.py"))
    files = {"t.csv": user_files.digest(here / "t.csv")}
    record = Withheld(is_copy=True, files=files, secrets={"mine.py": [1]})
    (code.parent / "withheld.json").write_text(record.model_dump_json())
    (here / "t.csv").write_text("a,c")
    (here / "mine.py").write_bytes(source + b"\nedited = True")
    with chdir(here):
        with pytest.raises(ConfigError, match=r"t.csv \(SHA-256.*differs.*mine.py.*line 1"):
            user_files.require_whole(code)
        with (
            user_files.using(code),
            pytest.raises(ConfigError, match="masked"),
            user_files.in_view(),
        ):
            pass
        (here / "t.csv").write_text("a,b")
        (here / "mine.py").write_bytes(source)
        user_files.require_whole(code)
    assert ((code / "mine.py").read_bytes(), (code / "t.csv").read_text()) == (source, "a,b")

    (code.parent / "withheld.json").write_text('{"is_copy": true, "files": {"../x.csv": null}}')
    with pytest.raises(DataError, match="no file of a run"):
        user_files.require_whole(code)
