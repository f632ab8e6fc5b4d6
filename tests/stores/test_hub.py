"""hf://, with a real model and with a mock that fails."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors import safe_open

import reshard as api
from arithmetic.models import adapted, build
from reshard._stores import base
from stores import mock_service
from stores.mock_service import Response
from stores.real_bucket import files_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODEL = "hf://org/model"


@pytest.fixture
def hub(monkeypatch):
    service = mock_service.Hub()
    for name, value in {
        "ENDPOINT": service.endpoint,
        "TOKEN": "dummy-secret",
        "HOME": "home",
    }.items():
        monkeypatch.setenv(f"HF_{name}", value)
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    build(hidden_size=128).save_pretrained("base")
    service.put_folder(Path("base"), "/files")
    yield service
    service.close()


def test_a_real_model_is_read_without_being_downloaded(monkeypatch, tmp_path):
    name = "h.3.mlp.c_fc.weight"
    with safe_open(hf_hub_download("distilbert/distilgpt2", "model.safetensors"), "pt") as file:
        expected = file.get_tensor(f"transformer.{name}")[5:9]
    url = "hf://distilbert/distilgpt2"
    for cache in (constants.HF_HUB_CACHE, tmp_path):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        assert api.inspect(url)["format"] == "hf"
        rows = api.open(url, framework="torch").model[f"transformer.{name}"][5:9]
        assert torch.equal(rows, expected)
    assert not files_in(tmp_path)


def test_like_fetches_only_side_files_and_headers(reshard, hub):
    reshard("convert", "base", "run", "--to", "dcp")
    Path("run/config.json").unlink()
    reshard("convert", "run", "local", "--to", "hf", "--like", "base")
    reshard("convert", "run", "out", "--to", "hf", "--like", f"{MODEL}@refs%2Fpr%2F1")
    assert files_in("out") == files_in("local")
    assert hub.bytes_sent_of("/cdn/org/model/model.safetensors") < 20_000
    (lookup,) = [one for one in hub.requests if "/revision/" in one.path]
    assert lookup.headers["authorization"] == "Bearer dummy-secret"


def test_an_adapters_base_is_suggested_and_not_followed(reshard, hub):
    live = adapted(build(hidden_size=128), target_modules=["q_proj"])
    live.peft_config["default"].base_model_name_or_path = "org/model"
    live.save_pretrained("adapter", save_embedding_layers=False)
    merge = ("convert", "adapter", "out", "--merge-adapter")
    reshard.refuses(*merge, saying=["--like hf://org/model"])
    reshard.refuses(*merge, "--like", "org/model", saying=["give hf://org/model"])
    Path("org/model").mkdir(parents=True)
    assert "hf://" not in reshard.refuses(*merge, saying=["the folder of org/model"])
    assert not hub.requests
    reshard(*merge, "--like", MODEL)
    reshard("convert", "adapter", "local", "--merge-adapter", "--like", "base")
    assert files_in("out") == files_in("local")


def test_a_cut_body_and_a_busy_server_are_retried(reshard, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint.replace("://", "://user:dummy-secret@"))
    faults = itertools.chain(
        ["cut", Response(503, headers={"Retry-After": 0})], itertools.repeat(None)
    )
    hub.fault = lambda one: next(faults) if "/cdn/" in one.path else None
    done = reshard.run("diff", MODEL, "base")
    assert done.returncode == 0 and "503" in done.stderr and "secret" not in done.stderr


@pytest.mark.parametrize(
    ("url", "response", "words"),
    [
        ("hf://org/absent", None, "does not have it"),
        (f"{MODEL}@absent", None, "no such revision"),
        ("hf://model", None, "hf://org/name"),
        (MODEL, Response(403, headers={"X-Error-Code": "GatedRepo"}), "HF_TOKEN"),
        (MODEL, Response(200, b"x" * 100_000), "does not send parts"),
    ],
)
def test_a_failure_is_named_without_secrets(reshard, hub, url, response, words):
    hub.fault = lambda one: response if "/cdn/" in one.path else None
    assert "secret" not in reshard.refuses("merge", url, "out", saying=[url, words])


def test_the_hub_is_not_written_to(reshard, hub):
    reshard.refuses("merge", "base", f"{MODEL}/new", saying=["can only be read"])


def test_an_endless_listing_is_given_up_at_the_limit(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
    monkeypatch.setattr(base, "MOST_NAMES", 1000)

    def page_for(request):
        if "/tree/" not in request.path:
            return None
        number = len(hub.requests)
        files = [{"type": "file", "path": f"{number}-{n}", "size": 1, "oid": ""} for n in range(99)]
        link = f'<{hub.endpoint}{request.path}?cursor={number}>; rel="next"'
        return Response(body=json.dumps(files).encode(), headers={"Link": link})

    hub.fault = page_for
    with pytest.raises(api.UnsupportedError, match=f"{MODEL}.*more than 1,000 names"):
        api.inspect(MODEL)
    assert len(hub.requests) < 15
