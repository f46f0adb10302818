import pytest

from mlhpc.utils.credentials import redact

SECRET = "made0up1Value2"
FORMS = [
    "https_proxy=http://me:@@@proxy.example:80",
    "git clone https://@@@git.example/a.git",
    "curl 'https://data.example/a?x=1&sig=@@&y=2'",
    "https://hooks.slack.com/services/@@",
    "curl -H 'Authorization: Bearer @@'",
    "-----BEGIN RSA PRIVATE KEY-----@@-----END RSA PRIVATE KEY-----",
    'os.environ["WANDB_API_KEY"] = "@@"',
    'wandb.login(key="@@")',
    "wandb login @@",
    '{"db_password": "@@"}',
    '{"time_ms": 1, "key": "hub_token", "value": "@@"}',
    "export HF_TOKEN=@@; train",
    "aws_secret_access_key = @@",
    "  password: @@",
    "tool --auth-token @@ --quiet",
]


@pytest.mark.parametrize("form", FORMS)
def test_a_credential_is_replaced_and_the_rest_stays(form):
    found = []
    cleaned = redact(form.replace("@@", SECRET), found=lambda kind, value: found.append(value))
    assert (cleaned, found) == (form.replace("@@", "WITHHELD"), [SECRET]) and redact(cleaned) == cleaned


@pytest.mark.parametrize("prefix", ["ghp_", "hf_", "nvapi-", "glpat-", "sk-", "xoxb-"])
def test_a_token_is_known_by_its_issuers_prefix(prefix):
    assert redact(f"use {prefix}{'a1' * 18} here") == "use WITHHELD here"


@pytest.mark.parametrize(
    "code",
    [
        "login(token=user_token)",
        'QUALITY_KEY = "top1_eval_error"',
        'pad_token = "<padding>"',
        'password = os.environ["DB_PASSWORD"]',
        'url = f"https://{user}:{password}@{host}"',
        '"docker://nvcr.io/nvidia/pytorch:24.01@sha256:0123"',
        '"git+https://git.example:8080/a.git@main"',
        '"export HF_TOKEN=$HUB_TOKEN"',
    ],
)
def test_code_that_only_speaks_of_credentials_stays(code):
    assert redact(code, is_python=True) == code
