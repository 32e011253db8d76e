"""The node-local cache of staged blocks, and training with and without it."""

import hashlib
import multiprocessing
import os
import re
import stat
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.project import assert_same_bits
from workflow_lib.core.errors import ShardlineError
from workflow_lib.staging.blocks import Block
from workflow_lib.staging.cache import InsufficientSpaceError, NodeCache, resolve_cache_root
from workflow_lib.staging.settings import StagingSettings


def read_block(block):
    return [bytes([block.first_sample]) * 500] * 2


def make_blocks(*numbers):
    digests = {number: hashlib.sha256(bytes([number]) * 1000).hexdigest() for number in numbers}
    return [Block(dataset=0, first_sample=n, lane=0, extents=[], bytes=1000, sha256=digests[n]) for n in numbers]


def cached_numbers(cache):
    return sorted(path.read_bytes()[0] for path in cache.blocks_dir.iterdir())


def stage(root, *numbers, max_bytes=None):
    with NodeCache(root, max_bytes).lease(make_blocks(*numbers), read_block) as stats:
        return stats.copied_bytes, stats.reused_bytes, stats.num_damaged


def test_a_block_is_copied_once_and_again_only_if_damaged(tmp_path):
    assert stage(tmp_path, 1, 2) == (2000, 0, 0)
    assert stage(tmp_path, 1, 2, 3) == (1000, 2000, 0)
    (tmp_path / "blocks" / make_blocks(2)[0].sha256).write_bytes(b"\x07" * 1000)
    assert stage(tmp_path, 1, 2, 3) == (1000, 2000, 1)
    assert cached_numbers(NodeCache(tmp_path)) == [1, 2, 3]


def test_concurrent_jobs_share_one_copy(tmp_path):
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        counts = [job.result() for job in [pool.submit(stage, tmp_path, *range(200)) for _ in range(4)]]
    assert sum(copied for copied, _, _ in counts) == 200_000
    assert cached_numbers(NodeCache(tmp_path)) == list(range(200))


def test_the_longest_unused_block_goes_first_and_a_leased_one_never(tmp_path):
    cache = NodeCache(tmp_path, max_bytes=3000)
    with cache.lease(make_blocks(1), read_block):
        stage(tmp_path, 2, 3)
        os.utime(cache.blocks_dir / make_blocks(1)[0].sha256, (0, 0))
        os.utime(cache.blocks_dir / make_blocks(3)[0].sha256, (1, 1))
        stage(tmp_path, 4, max_bytes=3000)
        assert cached_numbers(cache) == [1, 2, 4]
        with pytest.raises(InsufficientSpaceError, match=r"has room for 2\.0 kB, and 3\.0 kB is needed"):
            stage(tmp_path, 5, 6, 7, max_bytes=3000)
        assert cached_numbers(cache) == [1, 2, 4]
    stage(tmp_path, 5, 6, 7, max_bytes=3000)
    assert cached_numbers(cache) == [5, 6, 7]


def test_a_killed_jobs_lease_protects_nothing(tmp_path):
    def die_with_lease():
        with NodeCache(tmp_path).lease(make_blocks(1), read_block):
            os.kill(os.getpid(), 9)

    job = multiprocessing.get_context("fork").Process(target=die_with_lease)
    job.start()
    job.join()
    stage(tmp_path, 2, max_bytes=1000)
    assert (job.exitcode, cached_numbers(NodeCache(tmp_path))) == (-9, [2])


def test_the_cache_is_its_owners_alone(tmp_path):
    (tmp_path / "open").mkdir(mode=0o777)
    NodeCache(tmp_path / "open")
    assert stat.S_IMODE((tmp_path / "open").stat().st_mode) == 0o700
    (tmp_path / "link").symlink_to(tmp_path / "open")
    with pytest.raises(ShardlineError, match="not a folder of your own"):
        NodeCache(tmp_path / "link")


def test_the_folder_is_resolved_on_the_node(monkeypatch):
    settings = StagingSettings(dir="/scratch/${NODE_DISK}")
    with pytest.raises(ShardlineError, match=r"staging.dir uses \$NODE_DISK, which is not set"):
        resolve_cache_root(settings)
    monkeypatch.setenv("NODE_DISK", "nvme0")
    assert str(resolve_cache_root(settings)) == f"/scratch/nvme0/shardline-{os.getuid()}"


@pytest.mark.parametrize(
    ("staging", "message"),
    [
        ({"max_gb": 1e-6}, r"reads the data in place: .* has room for 1\.0 kB, and 1\d\.\d kB is needed"),
        ({"partition_by": "off"}, None),
    ],
)
def test_reading_in_place_gives_the_same_result(make_project, tmp_path, caplog, staging, message):
    in_place = make_project("in place", staging=staging).prepare().train()
    assert re.search(message, caplog.text) if message else "reads the data in place" not in caplog.text
    assert not list(tmp_path.glob("tmp/shardline-*/blocks/*"))
    assert_same_bits(in_place, make_project("staged").prepare().train())
    assert list(tmp_path.glob("tmp/shardline-*/blocks/*"))


def test_a_damaged_staged_file_is_copied_again(make_project, tmp_path, caplog):
    first = make_project("first").prepare().train()
    (staged,) = tmp_path.glob("tmp/shardline-*/blocks/*")
    staged.write_bytes(staged.read_bytes()[::-1])
    assert_same_bits(make_project("second").prepare().train(), first)
    assert "copied 1 damaged staged file again" in caplog.text
