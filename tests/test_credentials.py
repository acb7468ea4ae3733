"""Secrets on the command line reach no report and no record."""

import shlex

import pytest

from deskpod.support.credentials import masked_command, secrets_in, without_credentials

SECRET = "s3cr3t-Value"


@pytest.mark.quick
@pytest.mark.parametrize(
    "command",
    [
        "hf_access_token={}",
        "--wandb-api-key {}",
        "--password={}",
        "--key {}",
        "GEMINI_KEY={}",
        "--opts WANDB.API_KEY {}",
        "-- env HF_TOKEN={} python",
        "+logger.apiKey={}",
        "--env=AWS_SECRET_ACCESS_KEY={}",
        "sh -c 'WANDB_API_KEY={} python train.py --token {} --steps 3'",
        """--config '{"auth": {"client_secret": "{}"}, "steps": 3}'""",
        "--header 'Authorization: Bearer {}'",
        "--data https://{}@host/path?X-Goog-Signature={}",
    ],
)
def test_secret_is_masked_and_nothing_else(command):
    assert masked_command(shlex.split(command.replace("{}", SECRET))) == shlex.split(command.replace("{}", "..."))


@pytest.mark.quick
def test_token_is_known_by_its_issuers_prefix():
    assert masked_command(["train.py", "hf_" + "a1" * 17]) == ["train.py", "..."]


@pytest.mark.quick
def test_words_of_the_field_are_no_secrets():
    words = shlex.split(
        "--max-tokens 512 tokenizer_path=a/b eos_token=</s> --key image --rng-key 3 --use-auth --steps 2"
    )
    assert masked_command(words) == words


@pytest.mark.quick
def test_a_logs_line_keeps_its_code_and_its_paths():
    line = "train.py --api-key {} token = next(tokens) secret=config.secret"
    assert without_credentials(line.format(SECRET)) == line.format("...")
    assert (
        secrets_in(
            [
                "--auth",
                "kerberos",
                "ssh://student42@cluster",
                "PWD=/home/me/project",
                "GOOGLE_APPLICATION_CREDENTIALS=/keys/account.json",
            ]
        )
        == []
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("Invalid header value b'Bearer {}'", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.dBjftJeZ4CVP"),
        ("connection failed: user=ann password={} port=1", "Tr0ub4dor&3"),
        ("bad config {{'db_password': '{}', 'token': 'the'}}", "correct horse"),
        ("Command '['wandb', 'login', '{}']' failed", "0123456789abcdef" * 2),
        ("404 for url: https://hooks.example.com/services/{}", "T000/B000/abcdefgh12345678"),
        ("refused: access_token={}&user.id=3", "9f8e7d6c5b4a3210"),
        ("credentials: /home/a/key.json api_key={}", "k3y"),
        ("no answer from /bot{}", "123456:abcdefgh12345678/send"),
        ("https://{}@example.com/ and http://example.com:80/a@b", "ann:pa/ss"),
    ],
)
def test_secret_in_an_errors_text(line, secret):
    assert without_credentials(line.format(secret)) == line.format("...")


@pytest.mark.parametrize("failure", ["raise ValueError(sys.argv)", "argparse.ArgumentParser().parse_args()"])
def test_no_file_and_no_output_has_the_secret(warm, failure):
    warm.write("job.py", f"import argparse, os, sys, jax\nprint(os.environ['HF_TOKEN'])\n{failure}")
    outcome = warm.run("--html", "page.html", "--env", f"HF_TOKEN={SECRET}2", "job.py", "--api-key", SECRET)
    assert outcome.kinds == ["host-exception"] and "--api-key" in (warm.path / "page.html").read_text()
    assert SECRET not in outcome.stdout + outcome.stderr
    assert [path for path in warm.path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
