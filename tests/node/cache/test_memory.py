import os

from node.cache import memory


def test_a_peer_reads_the_cache_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    cache, segment = memory.create(4096, "boot")
    with cache, os.fdopen(segment.fd, "rb"), os.fdopen(memory.open_peer(segment, "boot"), "rb") as peer:
        cache[:5] = b"pages"
        assert peer.read(5) == b"pages" and not os.get_inheritable(segment.fd)
