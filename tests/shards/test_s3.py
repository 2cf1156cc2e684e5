"""`s3://`, against moto's server on the loopback interface."""

import multiprocessing

import pytest

from shards.made_up import lay_out, png, read_all
from vpntk_shards import ShardError, index, open_shards, pack, shard_hashes, store

IMAGES = [png(n) for n in range(5)]


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    import s3fs
    from moto.server import ThreadedMotoServer

    folder = tmp_path_factory.mktemp("s3")
    pack(lay_out(folder / "source", [f"a/{n}.png" for n in range(5)]), folder / "shards", shard_size=2)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    # With these, the client reads no profile, asks nobody for credentials, and talks to this server alone.
    environment = {
        **dict.fromkeys(
            ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), "http://{}:{}".format(*server.get_host_and_port())
        ),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(folder / "absent")),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        patch.setattr(store, "FIRST_WAIT_SECONDS", 0)
        for name, value in environment.items():
            patch.setenv(name, value)
        client = s3fs.S3FileSystem(skip_instance_cache=True)
        client.mkdir("scans")
        for path in (folder / "shards").iterdir():
            client.pipe(f"scans/whole/{path.name}", path.read_bytes())
            client.pipe(f"scans/damaged/{path.name}", path.read_bytes().replace(IMAGES[0], IMAGES[0][::-1]))
        yield "s3://scans"
        s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_shards_are_read_and_indexed_from_s3(bucket, tmp_path):
    assert [sample.data for sample in read_all(f"{bucket}/whole")] == IMAGES
    assert index(f"{bucket}/whole/", tmp_path / "index", classes=["a"]).count == 5
    assert [sample.data for sample in read_all(tmp_path / "index")] == IMAGES
    remote, indexed = (shard_hashes(open_shards(place)) for place in (f"{bucket}/whole", tmp_path / "index"))
    assert remote.content.tolist() == indexed.content.tolist()


def test_a_forked_worker_reads_from_s3(bucket):
    shards = open_shards(f"{bucket}/whole")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(shards.read, [1]).get(60) == shards.read(1)


def test_faults_on_s3(bucket):
    with pytest.raises(ShardError, match="fails its checksum"):
        open_shards(f"{bucket}/damaged").read(0)
    with pytest.raises(ShardError, match=r"manifest\.json is missing"):
        open_shards(f"{bucket}/absent")
