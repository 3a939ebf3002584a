import pytest
from hypothesis import given, settings, strategies as st

from cudatriage import views
from cudatriage.report import Report
from cudatriage.views.redact import redact
from tests.views import reports

# Made up, and joined here so that no scanner takes this file for a leak.
RANDOM = "Zq7" + "xK2mPv9Lw4Tn8Rb5Yc3Hd6Fg1Js0AeU"
HF = "hf_" + RANDOM
HEX = "0f3a" * 10
SHARED = ["html", "markdown"]


def redacted(text):
    return "\n".join(redact(Report(excerpt=tuple(text.split("\n"))))[0].excerpt)


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("logging in with {}.", HF),
        ("GET /x?next=a%3D{}", HF),
        ("'first\\n{}'", HF),
        ("clone with {}", "ghp_" + RANDOM),
        ("clone with {}", "github_pat_11AB_" + RANDOM),
        ("caller {} denied", "AKIA" + "EXAMPLE234567ABC"),
        ("aws_secret_access_key = {}", "wJal/" + RANDOM + "+K7"),
        ("wandb login --relogin {}", HEX),
        ("WANDB_API_KEY={} python train.py", HEX),
        ("wandb.login(key='{}')", HEX),
        ("using {}", "wandb_v1_" + RANDOM),
        ("using {}", "sk-proj-" + RANDOM),
        ("Authorization: Bearer {}", "abc.def-123"),
        ("'Authorization': 'Basic {}'", "dXNlcjpwdw=="),
        ("Authorization: Basic {}", "dXNlcjpwdw=="),
        ("session {} expired", f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}"),
        ("postgres://reader:{}@db:5432/birds", "p@ss:word"),
        ("redis://:{}@cache/0", "pw"),
        ("s3://id:{}@bucket/key", "with/slash"),
        ("git+https://{}@example.org/r.git", RANDOM),
        ("curl -u me:{} example.org", "pw"),
        ("https://example.org/a?x=1&api_key={}&y=2", "abc"),
        ("https://example.org/a?sv=1&sig={}", "ab%2Bcdefgh"),
        ("https://example.org/a?X-Amz-Signature={}", HEX),
        ("api_key={}", "short"),
        ("Namespace(lr=0.1, api_key='{}', seed=1)", "two words"),
        ("connect(password={})", "a&b,c"),
        ('"password": "{}",', 'a\\"b'),
        ('\\"apiKey\\": \\"{}\\"', "nested"),
        ('os.environ["HF_TOKEN"] = "{}"', "plain"),
        ("extra=OPENAI_API_KEY={}", "abc"),
        ("x-api-key: {}", "abc"),
        ("client_secret: {}", "abc"),
        ("MY_SERVICE_TOKEN={}", "lettersonly"),
        ("?token={}", HEX),
        ("token={}", RANDOM),
        ("train.py --api-key {} --lr 0.1", "abc"),
        ("train.py --token {}", "lettersonly"),
        ("Command ['train.py', '--password', '{}']", "abc"),
        ("a\n{}\nb", f"-----BEGIN RSA PRIVATE KEY-----\n{RANDOM}\n-----END RSA PRIVATE KEY-----"),
    ],
)
def test_only_the_secret_goes(line, secret):
    result = redacted(line.format(secret))
    assert result in (line.format("[redacted]"), line.replace("Basic ", "").format("[redacted]"))


@pytest.mark.parametrize(
    "line",
    [
        "pad_token=<pad> eos_token='<|endoftext|>' pad_token_id=50257 max_tokens=128",
        "next_token = torch.multinomial(probs, 1)",
        "token = input_ids[i]",
        "EOS_TOKEN = '</s>'",
        "--tokenizer distilbert-base-uncased-v123 --max-tokens 12345678",
        "--use-auth-token --lr 0.1",
        "Missing key: backbone.layer1.0.conv1.weight",
        "key = self.key_projection2d(x)",
        "use_auth_token=True, api_key=None",
        "Client(api_key=args.key, password=password)",
        "login(hf_token=os.environ['NAME'])",
        "export HF_TOKEN=$FROM_VAULT",
        "if password == other:",
        "hf_hub_download(repo)",
        f"commit {HEX}",
        "tcp://127.0.0.1:29500 and http://host:8080/pkg/@scope",
        "PWD=/srv/birds",
        "docker run -u 1000:1000 image",
        "python -u train.py",
        "Assertion `srcIndex < srcSelectDimSize` failed.",
    ],
)
def test_ordinary_log_text_stays(line):
    assert redacted(line) == line


@pytest.mark.parametrize(
    "line",
    [
        'File "/home/{}/birds/train.py", line 3',
        "cd /home/{}",
        "/Users/{}/birds",
        "/gpfs/home2/{}/birds",
        "/global/homes/q/{}/birds",
        "C:\\Users\\{}\\birds\\train.py",
        "'C:\\\\Users\\\\{}\\\\birds'",
        "/mnt/c/Users/{}/birds",
        "/home/{0}/a /scratch/{0}/b /tmp/torchinductor_{0}/c {0}@node1:~$",
    ],
)
@pytest.mark.parametrize("name", ["quill", "q.ill-2", "小鳥"])
def test_user_names_go_and_paths_stay(line, name):
    assert redacted(line.format(name)) == line.format("USER")


def test_a_windows_name_may_hold_spaces():
    assert redacted("C:\\Users\\Q O'Ill\\a b\\c.py") == "C:\\Users\\USER\\a b\\c.py"


def test_a_name_that_is_also_a_word_is_removed_only_as_a_folder():
    assert redacted("/home/max/a.py: torch.max(x)") == "/home/USER/a.py: torch.max(x)"
    assert redacted("/home/runner/lib/runner/loop.py") == "/home/USER/lib/runner/loop.py"


def test_arguments_go_whole_and_so_do_their_echoes():
    command = ("t.py", "--api-key", "open sesame", "--db-password=a b", "--lr", "1", "--token")
    report = Report(command=(*command, RANDOM), notes=("sent open sesame twice",))
    clean, _ = redact(report)
    assert clean.command == (
        *("t.py", "--api-key", "[redacted]", "--db-password=[redacted]", "--lr", "1"),
        *("--token", "[redacted]"),
    )
    assert clean.notes == ("sent [redacted] twice",)


def test_variables_come_only_from_the_allow_list():
    variables = {"NCCL_DEBUG": "INFO", "CUDA_API_KEY": "k", "PROJECT": "birds", "RANK": "3"}
    clean, account = redact(Report(variables=variables))
    assert clean.variables == {"NCCL_DEBUG": "INFO", "RANK": "3"}
    assert "1 named secret, 1 environment variable." in account


@pytest.mark.parametrize("format", SHARED)
def test_every_string_of_a_report_is_covered(format):
    for report in reports.with_and_without_pinpoint(reports.filled(f"/home/quill/a.py {HF}")):
        text = views.render(report, format)
        assert RANDOM not in text
        assert "quill" not in text
        assert "Removed for sharing: 1 Hugging Face token, " in text and "1 user name" in text


@pytest.mark.parametrize("format", SHARED)
def test_neither_a_colour_code_nor_a_cut_hides_a_secret(format):
    split = f"{HF[:9]}\x1b[0m{HF[9:]}"
    across_cuts = [f"{'.' * length} {HF} {'.' * 5000}" for length in range(2970, 3000, 6)]
    text = views.render(Report(excerpt=(split, *across_cuts)), format)
    assert "characters cut" in text
    assert RANDOM[:3] not in text
    assert RANDOM[-6:] not in text


def test_private_formats_and_no_redact_keep_everything():
    report = Report(verdict=HF, variables={"PROJECT": "birds"})
    assert all(HF in views.render(report, format) for format in ("text", "json"))
    for format in SHARED:
        text = views.render(report, format, redact=False)
        assert HF in text
        assert "PROJECT=birds" in text
        assert "Not redacted" in text


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["token", "password", "--", "://", *"=:'\"\\ @\n/x", HF])))
def test_a_token_never_survives_its_surroundings(pieces):
    text = "".join(f" {piece} " if piece == HF else piece for piece in pieces)
    assert RANDOM not in redacted(text)


@pytest.mark.parametrize(
    "unit",
    ["a", "token=", "a=", "://a:", "-eyJ", "wandb key ", "--a ", "key='", "/home/", " ", "-u a:"],
)
def test_text_that_would_stall_a_backtracking_pattern_is_read_to_its_end(unit):
    # At this length a quadratic pattern takes many minutes.
    assert redacted(f"{unit * (200_000 // len(unit))}\n{HF}").endswith("\n[redacted]")


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("  db_password ................ {}", "correct-horse9"),
        ("GET https://api.telegram.org/bot7012345678:{}/getMe", "AAF" + "k3Rz" * 8),
        ("host=adb-1.net {}", "dapi" + "0a1b" * 8),
        ("reading /mnt/d/Users/Ana {}/set/1.png", "Kowalczyk"),
        (r"cwd is C:\Users\Ana {}", "Kowalczyk"),
        ("notify {} when done", "ana.k@lab.example.org"),
        ("wandb: Currently logged in as: {} (team)", "anak77"),
        ("saving to /scratch/{}/run1", "akowal"),
    ],
)
def test_everyday_secrets_go_and_the_footer_says_what_stays(line, secret):
    text = views.render(Report(excerpt=(line.format(secret),)), "markdown")
    assert secret not in text and "Host and project names" in text


@pytest.mark.parametrize(
    "line", ["  max_position_embeddings ...... 2048", "y = w @ x.grad", "git@github.com:a/b"]
)
def test_their_look_alikes_stay(line):
    assert redact(Report(excerpt=(line,)))[0].excerpt == (line,)
