"""A store on a real S3 server, behind a link that fails."""

import random
import shutil
import uuid

import fsspec
import pytest

from converters.errors import EngineryError, TransientError
from pipelines.store import bucket, retrying
from pipelines.store.store import Damaged, Store, blob_name
from tests.pipelines.faulty_link import FaultyLink
from tests.pipelines.project import ran

PIECE = 1 << 16
CONTENT = random.Random(0).randbytes(3 * PIECE + 5)
SLOW_DOWN, BROKEN = (503, "SlowDown"), (500, "InternalError")
# botocore itself makes three tries at a request, so it takes more than three faults to test ours.
MANY = 4


@pytest.fixture
def link(s3_server, monkeypatch):
    s3 = fsspec.get_filesystem_class("s3")
    link = FaultyLink(int(s3_server["AWS_ENDPOINT_URL"].rpartition(":")[2]))
    for name, value in (s3_server | {"AWS_ENDPOINT_URL": link.url}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(retrying, "WAITS", (0,) * len(retrying.WAITS))
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    monkeypatch.setattr(bucket, "_PIECE_BYTES", PIECE)
    s3.clear_instance_cache()
    yield link
    s3.clear_instance_cache()
    link.shutdown()
    link.server_close()


@pytest.fixture
def store(link):
    fsspec.filesystem("s3").makedirs("stores", exist_ok=True)  # the server has room for only a few buckets
    return Store(f"s3://stores/{uuid.uuid4().hex}")


def publish(store, folder):
    (folder / "made").mkdir(exist_ok=True)
    (folder / "made/weights").write_bytes(CONTENT)
    return store.publish("key", folder / "made", {}).files["weights"]


def elsewhere(store, folder, monkeypatch):
    """The same store, as a machine that remembers no hashes sees it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / uuid.uuid4().hex))
    return Store(store.location)


@pytest.mark.parametrize("fault", ["cut", "reset", "short", SLOW_DOWN, BROKEN, (429, "Busy")], ids=str)
def test_a_download_goes_on_from_the_piece_that_failed(store, link, tmp_path, fault):
    file = publish(store, tmp_path)
    link.spoil("GET", "blobs/", [None, *[fault] * MANY])
    store.copy_out(file, str(tmp_path / "copy"))
    assert (tmp_path / "copy").read_bytes() == CONTENT and not link.faults
    assert sum(headers["Range"].startswith("bytes=0-") for headers in link.requests) == 1


def test_a_download_that_stalls_is_taken_up_again(store, link, tmp_path, monkeypatch):
    file = publish(store, tmp_path)
    s3 = fsspec.get_filesystem_class("s3")
    monkeypatch.setattr(s3, "read_timeout", 0.5)
    s3.clear_instance_cache()
    link.spoil("GET", "blobs/", [None, "stall"])
    Store(store.location).copy_out(file, str(tmp_path / "copy"))
    assert (tmp_path / "copy").read_bytes() == CONTENT and not link.faults


def test_bytes_that_change_on_the_way_cost_nothing_that_is_stored(store, link, tmp_path, monkeypatch):
    file = publish(store, tmp_path)
    link.spoil("GET", "blobs/", ["flip"])
    store.copy_out(file, str(tmp_path / "copy"))
    assert (tmp_path / "copy").read_bytes() == CONTENT and not link.faults

    link.spoil("GET", "results/", ["flip"])
    assert store.result("key") and not link.faults

    other = elsewhere(store, tmp_path, monkeypatch)
    link.spoil("GET", "blobs/", ["flip"] * 100)
    assert other.result("key") is None
    with pytest.raises(Damaged):
        other.copy_out(file, str(tmp_path / "never"))
    link.spoil("GET", "blobs/", [])
    assert other.result("key") and not (tmp_path / "never").exists()


def test_a_damaged_object_counts_as_missing_and_is_replaced(store, tmp_path):
    file = publish(store, tmp_path)
    store.backend.write(blob_name(file.sha256), CONTENT[::-1])
    assert store.result("key") is None
    publish(store, tmp_path)
    assert store.backend.read(blob_name(file.sha256)) == CONTENT


def test_a_link_that_stays_down_leaves_no_part_behind(store, link, tmp_path, monkeypatch):
    file = publish(store, tmp_path)
    other = elsewhere(store, tmp_path, monkeypatch)
    for download in (lambda: other.result("key"), lambda: other.copy_out(file, str(tmp_path / "out/copy"))):
        link.spoil("GET", "blobs/", [None, *["cut"] * 100])
        with pytest.raises(TransientError, match=r"(?s)cannot be reached, in 7 tries.*AWS_ENDPOINT_URL"):
            download()
    assert not list((tmp_path / "out").iterdir())
    link.spoil("GET", "blobs/", [])
    assert other.result("key")


@pytest.mark.parametrize("fault", ["cut", "reset", "short", SLOW_DOWN], ids=str)
def test_a_listing_is_whole(store, link, fault):
    for index in range(3):
        store.write(f"pins/{index}", {})
    link.spoil("GET", "list-type", [fault] * MANY)
    assert store.names("pins") == ["pins/0", "pins/1", "pins/2"] and not link.faults


@pytest.mark.parametrize("fault", ["cut upload", "flip upload", SLOW_DOWN, (400, "IncompleteBody")], ids=str)
def test_an_upload_is_whole(store, link, tmp_path, fault):
    link.spoil("PUT", "blobs/", [fault] * MANY)
    file = publish(store, tmp_path)
    assert store.backend.read(blob_name(file.sha256)) == CONTENT and not link.faults


def test_an_upload_in_parts_is_whole(store, link, tmp_path, monkeypatch):
    content = CONTENT * 60
    (tmp_path / "large").write_bytes(content)
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda *_, **__: 5 << 20, raising=False)
    link.spoil("PUT", "partNumber=2", ["cut upload"] * MANY)
    store.backend.take(str(tmp_path / "large"), "blobs/large", "")
    assert store.backend.read("blobs/large") == content and not link.faults


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        ((403, "AccessDenied"), "must be allowed to list, read"),
        ((400, "ExpiredToken"), "Renew your credentials"),
        ((400, "InvalidBucketName"), "Check its address"),
    ],
    ids=str,
)
def test_a_refusal_is_not_tried_again(store, link, tmp_path, fault, fix):
    file = publish(store, tmp_path)
    link.spoil("GET", "blobs/", [None, fault])
    with pytest.raises(EngineryError, match=f"(?s)refused the request.*{fault[1]}.*{fix}") as raised:
        store.copy_out(file, str(tmp_path / "copy"))
    assert len(link.requests) == 2 and not isinstance(raised.value, TransientError)


def test_a_wrong_key_is_named_at_once(store, link, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    with pytest.raises(EngineryError, match=r"(?s)refused the request.*AWS_SECRET_ACCESS_KEY"):
        Store(store.location)


def test_no_message_shows_a_password():
    with pytest.raises(EngineryError, match="store nosuch://host/store is of an unknown kind"):
        Store("nosuch://me:hunter2@host/store")


def test_a_build_is_fetched_whole_over_a_link_that_cuts_most_downloads(store, link, project):
    project.add().built(store=store.location)
    products = project.products()
    shutil.rmtree(project.out)
    link.spoil("GET", "blobs/", ["cut", "reset", None] * 100)
    assert not ran(project.built(store=store.location))
    assert project.products() == products and len(link.requests) > 6
