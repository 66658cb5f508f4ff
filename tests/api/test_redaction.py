import pytest

from kubetrain.api.redaction import WITHHELD, without_secrets

SECRET = "s3cr3t"


@pytest.mark.parametrize(
    "value",
    [
        {"hf_token": SECRET},
        {"logger": {"apiKey": SECRET}},
        {"credentials": {"user": SECRET, "more": [SECRET]}},
        ["--epochs", "3", "--hub-token", SECRET],
        [f"--password={SECRET}"],
        ["sh", "-c", f"WANDB_API_KEY='a {SECRET}' python train.py --token  {SECRET} --lr 1"],
        [f"--index-url https://me:{SECRET}@example.com/simple"],
        f"https://example.com/data?sv=1&sig={SECRET}&X-Amz-Signature={SECRET}",
        f"postgres://me:a@{SECRET}@example.com/db",
        f"postgres://me:a/{SECRET}@example.com/db",
        {"api_keys": [SECRET], "HFToken": SECRET, "header": f"Authorization: Bearer {SECRET}"},
        {"password": 123456},
        {"model": f"hf_{SECRET * 6}"},
    ],
)
def test_a_secret_is_withheld(value):
    assert SECRET not in (left := str(without_secrets(value)))
    assert WITHHELD in left


@pytest.mark.parametrize(
    "value",
    [
        {"max_tokens": "8", "tokenizer": "gpt2", "pad_token": "<pad>", "eosToken": "</s>", "key": "text"},
        {"source": {"git": {"url": "git@example.com:team/code", "secretName": "git"}}},
        {"token": True, "password": None, "secret": ""},
        ["git+https://example.com:8443/team/code@main", "s3://bucket/a@b", {"class_token": "first", "token": 3}],
        ["--use-token", "--lr", "1e-3", "--name=a b"],
        "task-specific-pretraining-of-a-model x=1",
    ],
)
def test_other_values_stay(value):
    assert without_secrets(value) == value
