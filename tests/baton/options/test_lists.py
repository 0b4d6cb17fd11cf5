import pytest

from baton.options import lists
from node.settings import StartupError


@pytest.mark.parametrize(
    "text", ["prefill=1,decode=2", " Prefill = 1, DECODE=2,\n", "prefill decode decode", "prefill=1,mixed=0,decode=2"]
)
def test_roles_are_read_as_people_type_them(text):
    assert lists.roles(text) == ("prefill", "decode", "decode")


@pytest.mark.parametrize("text", ["prefil=1", "prefill=-1", "prefill=one", "prefill:1", "prefill=1=2", "prefill=²"])
def test_a_bad_role_is_named_beside_the_good_ones(text):
    with pytest.raises(StartupError, match=f"not {text!r}. Roles: prefill, decode"):
        lists.roles(text)


@pytest.mark.parametrize(("text", "count"), [("", 0), ("mixed=0", 0), ("prefill=200,decode=200", 400)])
def test_a_node_has_some_ranks_and_not_too_many(text, count):
    with pytest.raises(StartupError, match=f"asks for {count} ranks"):
        lists.roles(text)


def test_an_absent_flag_is_an_empty_list():
    assert lists.roles(None) == lists.ports(None, "--ports") == ()


def test_ports_keep_their_order():
    assert lists.ports("8203, 8202 0,0\n", "--ports") == (8203, 8202, 0, 0)


@pytest.mark.parametrize("text", ["65536", "-1", "80.5", "8202-8205", "9" * 5000], ids=lambda text: text[:9])
def test_a_bad_port_is_named_with_its_flag(text):
    with pytest.raises(StartupError, match=f"--ports takes .* not '{text[:9]}"):
        lists.ports(f"80,{text}", "--ports")


def test_addresses_need_no_scheme_and_count_once():
    typed = ["tcp://node-1.local:8202/, 10.0.0.1:1", "[::1]:8202", "TCP://10.0.0.1:1"]
    assert lists.addresses(typed, "--rank") == ("tcp://node-1.local:8202", "tcp://10.0.0.1:1", "tcp://[::1]:8202")


@pytest.mark.parametrize("text", ["host", "host:0", "host:70000", "http://host:80", "ipc:///rank", "a:1;b:2", "*:80"])
def test_a_bad_address_is_named_with_its_flag(text):
    with pytest.raises(StartupError, match=r"--rank: .* is not an address like tcp://HOST:PORT"):
        lists.addresses([text], "--rank")


@pytest.mark.parametrize("text", ["http://host:8000", "host:8000", "http://host:8000/", "http://host:8000/v1/"])
def test_a_routers_url_may_be_the_one_for_openais_client(text):
    assert lists.urls([text], "--router") == ["http://host:8000"]


@pytest.mark.parametrize("text", ["tcp://host:8000", "http://", "http://host:port", "http://[::1"])
def test_a_bad_url_is_named_with_its_flag(text):
    with pytest.raises(StartupError, match="--router takes a URL"):
        lists.urls([text], "--router")
