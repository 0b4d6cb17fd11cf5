import time

import pytest

from adapter.auth import SIGNATURE_SECONDS, Keys, is_loopback


@pytest.fixture(scope="module")
def keys():
    return Keys("the secret of this cluster")


def test_a_signature_holds_for_its_own_body_and_secret(keys):
    assert Keys("the secret of this cluster").verify(b"body", keys.sign(b"body"))
    assert not keys.verify(b"other body", keys.sign(b"body"))
    assert not Keys("the secret of another one").verify(b"body", keys.sign(b"body"))


def test_a_signature_expires_and_its_time_cannot_be_changed(keys):
    now = int(time.time())
    old = keys.sign(b"body", now - 2 * SIGNATURE_SECONDS)
    assert not keys.verify(b"body", old)
    assert not keys.verify(b"body", f"{now}.{old.partition('.')[2]}")


@pytest.mark.parametrize("signature", ["", ".", "-1.a", "²." + "0" * 64, "9" * 5000 + ".a", "1.é"], ids=range(6))
def test_junk_is_no_signature(keys, signature):
    assert not keys.verify(b"body", signature)


def test_every_interface_is_not_loopback():
    assert [is_loopback(host) for host in ("127.0.0.1", "localhost", "::1", "0.0.0.0", "::")] == [1, 1, 1, 0, 0]
