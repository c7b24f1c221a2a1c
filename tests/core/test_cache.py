import os

import torch

from steadytrain.core.data.cache import TensorCache, cache_key

ENTRY = [torch.arange(250, dtype=torch.float32), torch.ones(2, dtype=torch.bfloat16)]


def test_entries_come_back_exactly_and_damaged_ones_do_not(tmp_path):
    cache = TensorCache(tmp_path, 1e6)
    cache.put(key := cache_key("a"), ENTRY)
    torch.testing.assert_close(list(cache.get(key)), ENTRY, rtol=0, atol=0)

    (path,) = tmp_path.glob("*/*")
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + b"x"):
        path.write_bytes(damaged)
        assert cache.get(key) is None


def test_old_runs_entries_make_room_and_this_runs_stay(tmp_path):
    earlier = TensorCache(tmp_path, 4000)
    for name in "abc":
        earlier.put(cache_key(name), ENTRY)
    for path in tmp_path.glob("*/*"):
        os.utime(path, (0, 0))

    cache = TensorCache(tmp_path, 4000)
    cache.get(cache_key("b"))
    for name in "xyz":
        cache.put(cache_key(name), ENTRY)

    assert [name for name in "abcxyz" if cache_key(name) in cache] == ["b", "x", "y"]
    assert cache.is_full


def test_keys_keep_their_parts_apart():
    assert len({cache_key("ab", "c"), cache_key("a", "bc"), cache_key(b"abc"), cache_key("abc")}) == 4
