"""Reads and writes while the Hub fails, refuses or stays silent."""

from types import SimpleNamespace

import pytest
from huggingface_hub import close_session, constants, get_session
from tiny import same_weights, save_tiny

import gqa_convert
from gqa_convert.checkpoint import hub_calls, stores
from gqa_convert.checkpoint.source import open_source
from gqa_convert.errors import GqaError, RefusedError

REPO, SOURCE = "me/model", "me/source"
PAGE = (503, b"<html>Unavailable</html>", {"Content-Type": "text/html"})


def publish(hub, folder, name=SOURCE):
    hub.add(name, {path.name: path.read_bytes() for path in folder.iterdir()})


def push(folder, repo=REPO, **options):
    return gqa_convert.push(folder, repo, allow_poor=True, **options)


@pytest.fixture(autouse=True)
def waits(hub, llama, monkeypatch):
    hub.serve_this_process(monkeypatch)
    publish(hub, llama)
    monkeypatch.setattr(hub_calls, "time", SimpleNamespace(sleep=(slept := []).append))
    return slept


@pytest.mark.parametrize(
    "fault",
    [
        ("/commit/", 429),
        ("/commit/", 503),
        ("/commit/", "drop"),
        ("/commit/", "drop after"),
        ("/repos/create", "drop after"),
        ("/repos/create", 409, b"Cannot create repo: another conflicting operation is in progress"),
        ("whoami", 429),
        ("whoami", 200, b"<html>Sign in to this network</html>"),
        ("validate-yaml", *PAGE),
    ],
)
def test_a_push_outlasts_a_passing_fault(fault, hub, pooled, waits):
    hub.faults.append(fault)
    push(pooled)
    assert (hub.commits, hub.faults, waits) == (1, [], [1])


def test_a_failed_upload_of_weights_is_repeated(hub, pooled):
    hub.faults.append(("/blobs", 500))
    push(pooled)
    assert hub.files(REPO)["model.safetensors"] == (pooled / "model.safetensors").read_bytes()


@pytest.mark.parametrize("place", ["/api/models/", "/model.safetensors"])
@pytest.mark.parametrize("fault", [(429,), PAGE, ("drop",)])
def test_a_read_outlasts_a_passing_fault(place, fault, hub, waits):
    hub.faults.append((place, *fault))
    assert open_source(SOURCE).tensors
    assert (hub.faults, waits) == ([], [1])


def test_retries_end(hub, pooled, waits):
    hub.faults += [("validate-yaml", *PAGE)] * 9
    with pytest.raises(GqaError, match=r"answered 503\. Try again later") as raised:
        push(pooled)
    assert (raised.value.exit_status, waits) == (1, [1, 4, 15, 45])


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=280'}, {"Retry-After": "280"}])
@pytest.mark.parametrize("place", ["whoami", "validate-yaml", "/commit/"])
def test_a_rate_limit_is_waited_out(place, headers, hub, pooled, waits):
    hub.faults.append((place, 429, b"Slow down", headers))
    push(pooled)
    assert (waits, hub.commits) == ([281], 1)


def test_a_rate_limit_without_a_reset_time_gets_a_whole_window(hub, waits):
    hub.faults += [("/api/models/", 429)] * 6
    assert open_source(SOURCE).tensors
    assert sum(waits) > 300


def test_a_long_rate_limit_is_reported_at_once(hub, pooled, waits):
    hub.faults.append(("/commit/", 429, None, {"Retry-After": "3600"}))
    with pytest.raises(GqaError, match="in 60 minutes"):
        push(pooled)
    assert not waits


@pytest.mark.parametrize(
    "place", ["whoami", "/api/models/", "/repos/create", "validate-yaml", "/commit/"]
)
def test_a_silent_hub_times_out(place, hub, pooled, waits, monkeypatch):
    for name in ("READ_TIMEOUT", "WRITE_TIMEOUT"):
        monkeypatch.setattr(hub_calls, name, 0.5)
    hub.faults.append((place, "hang"))
    push(pooled)
    assert (hub.commits, waits[:1]) == (1, [1])


def test_a_timeout_of_years_downloads(hub, llama, monkeypatch):
    publish(hub, llama)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    close_session()
    assert gqa_convert.inspect(SOURCE).kv_heads == gqa_convert.inspect(llama).kv_heads


def test_timeouts_cover_a_new_session_and_leave_other_callers_alone(hub):
    def timeout():
        close_session()
        return get_session().get(f"{hub.url}/api/whoami-v2").request.extensions["timeout"]["read"]

    assert hub_calls.call_hub(timeout, REPO) == 30
    assert timeout() is None


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (("/commit/", 403, {"error": "Private storage limit reached"}), "storage limit reached"),
        (("/blobs", 403, {"error": "Private storage limit reached"}), "storage limit reached"),
        (("/commit/", 400, {"error": "Rejected.\nA file is too large"}), "file is too large"),
        (("validate-yaml", 400, {"errors": [{"message": "Unknown license"}]}), "Unknown license"),
    ],
)
def test_a_refused_push_gives_the_hubs_reason(fault, reason, hub, pooled, waits):
    hub.faults.append(fault)
    with pytest.raises(GqaError, match=reason) as raised:
        push(pooled)
    assert "token" not in str(raised.value)
    assert not waits


@pytest.mark.parametrize(
    ("status", "code", "reason"),
    [
        (403, None, "Please enable access to public gated repositories in your token settings"),
        (403, "GatedRepo", "Your request is awaiting a review"),
        (401, "GatedRepo", "Access is restricted. Please log in"),
    ],
)
def test_a_refused_read_gives_the_hubs_reason(status, code, reason, hub):
    headers = {"X-Error-Message": reason} | ({"X-Error-Code": code} if code else {})
    hub.faults.append(("/resolve/", status, None, headers))
    with pytest.raises(RefusedError, match=reason) as raised:
        open_source(SOURCE)
    assert "gated" in str(raised.value)
    assert "neither" not in str(raised.value)


@pytest.mark.parametrize("fault", [(429,), PAGE, ("drop",), ("hang",)])
def test_a_cached_model_does_not_wait_for_the_hub(fault, hub, pooled, out, waits, monkeypatch):
    monkeypatch.setattr(stores, "CACHED_TIMEOUT", 0.2)
    open_source(SOURCE).fetched()
    hub.faults += [("/", *fault)] * 99
    gqa_convert.convert(SOURCE, out, kv_heads=2, method="mean")
    assert same_weights(out, pooled)
    assert (out / "tokenizer.json").exists()
    assert not waits


@pytest.mark.parametrize("missing", ["model-00001-*", "*.index.json", "tokenizer*"])
def test_a_partly_cached_model_is_not_taken_for_the_whole(missing, hub, tmp_path):
    publish(hub, save_tiny(tmp_path / "sharded", "llama", shard="40KB"))
    folder = open_source(SOURCE).fetched().store.folder
    hub.faults += [("/", 500)] * 99
    assert len(open_source(SOURCE).shards) > 1
    for path in folder.glob(missing):
        path.unlink()
    with pytest.raises(GqaError, match="answered 500"):
        open_source(SOURCE)


@pytest.mark.parametrize(
    ("account", "repo", "why"),
    [
        ({"permissions": {"me": ["repo.content.read"]}}, REPO, "only read"),
        ({"permissions": {"me/other": ["repo.write"]}}, REPO, "do not let it create"),
        ({"orgs": [{"name": "org", "roleInOrg": "read"}]}, "org/model", "cannot create"),
        ({}, "org/closed", "not write access"),
    ],
)
def test_a_token_that_cannot_write_is_refused_before_the_work(account, repo, why, hub, llama, out):
    vars(hub).update(account)
    hub.add("org/closed", {}, writable=False)
    with pytest.raises(RefusedError, match=why):
        gqa_convert.convert(llama, out, kv_heads=2, method="mean", allow_poor=True, push=repo)
    assert not out.exists()


def test_narrow_rights_that_suffice_are_accepted(hub, pooled):
    hub.permissions = {"me": ["repo.write"]}
    hub.add("org/closed", {}, writable=False)
    push(pooled)
    push(pooled, "org/closed", create_pr=True)
    assert hub.commits == 2


def test_a_read_with_no_connection_gives_up_quickly(waits):
    def connect():
        raise hub_calls.httpx.ConnectError("refused")

    with pytest.raises(hub_calls.HubUnreachableError):
        hub_calls.call_hub(connect, "me/model")
    assert waits == [1, 4]
