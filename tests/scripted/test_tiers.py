"""What is saved in host memory and in files, when it comes back, and what a bad disk costs."""

from functools import partial

import pytest

from adapter.messages import CacheChanged, Reply, ResetPrefixCache
from adapter.roles import Role, Stage
from adapter.wire import encode
from node.scheduling.task import Phase
from node.settings import TierSettings
from node.tiers import folder
from node.tiers.jobs import Fault
from router.tenant import Tenant
from tests.scripted import test_lora, test_pictures, toys
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG, OTHER

HOST = TierSettings(host_bytes=2**18)
FILES = TierSettings(folder="disk")
SMALL = {"blocks": 32}  # room for one of the two prompts
HUGE = [token % 41 for token in range(600)]


def counted(rank, name, **labels):
    samples = (sample for family in rank.scheduler.metrics.registry.collect() for sample in family.samples)
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"baton_rank_tier_{name}_total" and labels.items() <= sample.labels.items()
    )


def ask(cluster, prompt, max_tokens=2, **options):
    """Gives the tokens of the prompt that were cached."""
    client = cluster.submit(prompt, max_tokens, **options)
    yield cluster.done(client)
    assert client.output == client.expected(cluster.ranks[client.request.route["prefill"]].device.weights)
    return client.request.cached_tokens


def written(cluster, rank):
    return cluster.until(lambda: not rank.scheduler.tasks and not rank.core.tiers.is_writing, "all is written")


def warm_folder(cluster, prompt=LONG, **options):
    """A rank that has just started, on a folder that holds the prompt."""
    (rank,) = yield from cluster.start("mixed", tiers=FILES, **options)
    yield from ask(cluster, prompt)
    yield written(cluster, rank)
    rank = cluster.restart(rank)
    yield cluster.settled()
    return rank, cluster.disks["disk"]


@pytest.mark.parametrize("cache", toys.CACHES)
@pytest.mark.parametrize(("tiers", "name"), [(HOST, "host"), (FILES, "files")])
@scripted
def test_an_evicted_prefix_comes_back(cluster, cache, tiers, name):
    (rank,) = yield from cluster.start("mixed", cache=cache, tiers=tiers, **SMALL)
    for prompt in (LONG, OTHER, OTHER[::-1]):  # with no pause in which to save
        assert (yield from ask(cluster, prompt)) == 0
    assert (yield from ask(cluster, LONG)) >= 92
    assert counted(rank, "hit_tokens", tier=name) >= 92


@scripted
def test_host_memory_that_is_smaller_than_the_cache_holds_what_the_cache_has_evicted(cluster):
    yield from cluster.start("mixed", blocks=104, tiers=TierSettings(host_bytes=64 * 1024))
    prompts = [[number, *LONG[1:]] for number in range(5)]  # 25 blocks each
    for prompt in prompts:
        yield from ask(cluster, prompt)
    assert (yield from ask(cluster, prompts[0])) == 96


@scripted
def test_a_prefix_is_computed_where_that_is_quicker_and_a_slow_disk_gets_another_try_later(cluster):
    rank, disk = yield from warm_folder(cluster, **SMALL)
    disk.speed = 30e3  # a block takes 30 ms, against 4 ms to compute
    for prompt in (LONG, OTHER, OTHER[::-1]):
        yield from ask(cluster, prompt)
        yield written(cluster, rank)
    assert rank.core.payload().tiers[0].speed < 40e3
    assert (yield from ask(cluster, LONG)) == 0
    disk.speed = 2e6
    yield cluster.sleep(61)
    assert (yield from ask(cluster, OTHER)) >= 64


@scripted
def test_a_tier_is_tried_however_fast_the_rank_computes(cluster):
    rank, _ = yield from warm_folder(cluster)
    assert rank.core.payload().tiers[0].speed == 0
    rank.scheduler.speeds[Stage.PREFILL] = 1e12
    assert (yield from ask(cluster, LONG)) == 96


@pytest.mark.parametrize("cache", ["dense", "hybrid"])
@scripted
def test_a_first_restore_stops_once_the_disk_proves_slower_than_computing(cluster, cache):
    rank, disk = yield from warm_folder(cluster, HUGE, blocks=160, cache=cache)
    disk.speed = 30e3
    assert (yield from ask(cluster, HUGE)) <= 32
    assert 0 < counted(rank, "restored_bytes") <= 8192  # one batch
    assert counted(rank, "faults") == 0


@scripted
def test_requests_with_one_prefix_restore_it_once(cluster):
    rank, _ = yield from warm_folder(cluster)
    clients = cluster.submit_batch([LONG] * 4, 3)
    yield cluster.done()
    assert [(client.right, client.request.cached_tokens) for client in clients] == [(True, 96)] * 4
    assert counted(rank, "restored_bytes") == 24 * 1024


@scripted
def test_other_weights_layouts_and_salts_miss(cluster):
    rank, _ = yield from warm_folder(cluster)
    assert (yield from ask(cluster, LONG, cache_salt="other")) == 0
    for differs in ({"weights": 1}, {"layout": "other"}):
        rank.kill()
        rank = cluster.add_rank("mixed", tiers=FILES, **differs)
        yield cluster.settled()
        assert (yield from ask(cluster, LONG)) == 0


def hits_from_files(cluster, add_rank, *requests):
    """Sends each request to a new rank on one folder, and gives the tokens that each restored."""
    cluster.add_router()
    hits = []
    for request in requests:
        rank = add_rank()
        yield cluster.settled()
        yield cluster.sleep(0.5)
        client = request()
        yield cluster.done(client)
        assert client.right
        hits.append(counted(rank, "hit_tokens"))
        yield written(cluster, rank)
        rank.kill()
    return hits


@scripted
def test_files_of_one_adapter_miss_for_another_and_for_the_base(cluster):
    add_rank = partial(test_lora.add_rank, cluster, "mixed", tiers=FILES)
    requests = (partial(test_lora.ask, cluster, name) for name in ("a", "b", "text", "a"))
    assert (yield from hits_from_files(cluster, add_rank, *requests)) == [0, 0, 0, 96]


@scripted
def test_files_of_one_tenant_miss_for_another(cluster):
    add_rank = partial(cluster.add_rank, "mixed", tiers=FILES)
    tenants = Tenant("a"), Tenant("b"), Tenant(), Tenant("a")
    requests = (partial(cluster.submit, LONG, 2, cache_salt=tenant.salt("")) for tenant in tenants)
    assert (yield from hits_from_files(cluster, add_rank, *requests)) == [0, 0, 0, 96]


@scripted
def test_files_miss_from_another_picture_on_and_a_restored_picture_is_not_encoded(cluster):
    def add_rank():
        rank = test_pictures.add(cluster, "mixed")
        rank.add_tiers(FILES, rank.device, cluster.disks["disk"], host_speed=4e6)
        return rank

    requests = (partial(test_pictures.ask, cluster, [1] * 9, file, [2] * 8) for file in (b"a", b"b", b"a"))
    assert (yield from hits_from_files(cluster, add_rank, *requests)) == [0, 8, 28]
    assert [rank.device.encoded for rank in cluster.ranks.values()] == [[b"a"], [b"b"], []]


@pytest.mark.parametrize("cause", ["damaged", "missing"])
@scripted
def test_a_bad_file_is_a_counted_miss_and_is_written_again(cluster, cause):
    rank, disk = yield from warm_folder(cluster)
    (path,) = (path for path in disk.files if path[1].end == 80)
    client = cluster.submit(LONG)
    yield cluster.phase(rank, client, Phase.PULLING)
    disk.files[path].pages = None
    if cause == "missing":
        del disk.files[path]
    yield cluster.done()
    assert (client.right, client.request.cached_tokens) == (True, 76)
    assert counted(rank, "faults", tier="files", cause=cause) == 1
    yield written(cluster, rank)
    assert disk.files[path].pages


@pytest.mark.parametrize("phase", [Phase.WAITING, Phase.PULLING])
@scripted
def test_a_hung_disk_delays_one_request_a_little_and_no_drain(cluster, phase, caplog):
    rank, disk = yield from warm_folder(cluster)
    first = cluster.submit(LONG)
    yield cluster.phase(rank, first, phase)
    disk.hangs = True
    yield cluster.done(seconds=2)
    assert first.right
    yield cluster.until(lambda: not cluster.rank_state(rank).payload.tiers[0].readable, "the router knows", 6)
    assert "The disk does not answer" in caplog.text
    second = cluster.submit(OTHER, 2)
    yield cluster.done(second, seconds=0.3)
    rank.handle(rank.core.drain)
    assert rank.core.is_drained
    disk.hangs = False
    yield cluster.until(lambda: len(disk.files) >= 50, "it has caught up")


@scripted
def test_a_full_disk_costs_only_hits_and_is_tried_again(cluster):
    (rank,) = yield from cluster.start("mixed", tiers=FILES)
    (disk := cluster.disks["disk"]).refuses = Fault.FULL
    yield from ask(cluster, LONG)
    yield cluster.until(lambda: cluster.rank_state(rank).payload.tiers[0].problem, "the router knows")
    assert not rank.core.tiers.is_writing
    disk.refuses = None
    yield cluster.until(lambda: len(disk.files) == 25, "the prompt is written")


@scripted
def test_a_disk_that_a_reset_has_emptied_is_healthy_again(cluster):
    (rank,) = yield from cluster.start("mixed", tiers=FILES)
    (disk := cluster.disks["disk"]).refuses = Fault.FULL
    yield from ask(cluster, LONG)
    yield cluster.until(lambda: rank.core.payload().tiers[0].problem, "a write has failed")
    disk.refuses = None
    yield from reset(cluster, rank)
    assert not rank.core.payload().tiers[0].problem


@scripted
def test_a_drain_writes_the_latest_text_first_and_ends_when_all_is_written(cluster):
    (rank,) = yield from cluster.start("mixed", blocks=256, tiers=FILES)
    (disk := cluster.disks["disk"]).speed = 10e3
    yield from ask(cluster, HUGE)
    yield from ask(cluster, LONG[::-1])
    rank.handle(rank.core.drain)
    yield cluster.until(lambda: rank.core.is_drained, "it has drained")
    order = [name.end for _, name in disk.files]
    assert len(order) == 175
    latest = list(range(4, 101, 4))
    assert any(order[at : at + 25] == latest for at in range(100))


@scripted
def test_ranks_keep_a_shared_folder_under_its_cap_and_drop_the_least_recently_used(cluster):
    tiers = TierSettings(folder="disk", folder_bytes=96 * 1024)
    ranks = yield from cluster.start("mixed", "mixed", tiers=tiers, policy="round-robin", **SMALL)
    files = cluster.disks["disk"].files
    yield from ask(cluster, LONG)
    for number in range(6):
        yield from ask(cluster, [number, *OTHER[1:]])
        assert (yield from ask(cluster, LONG)) == 96
        for rank in ranks:
            yield written(cluster, rank)
        assert len(files) <= 96
    assert len(files) >= 64


@pytest.mark.parametrize("cache", ["dense", "hybrid"])
@scripted
def test_a_stream_resumes_from_files_after_its_decode_rank_has_died(cluster, cache):
    ranks = yield from cluster.start("mixed", "mixed", blocks=256, cache=cache, tiers=FILES)
    client = cluster.submit(HUGE, 200)
    yield cluster.tokens(client, 150)
    victim = cluster.ranks[client.request.route["decode"]]
    victim.kill()
    yield cluster.done()
    assert client.right
    (heir,) = (rank for rank in ranks if rank.alive)
    # A recurrent state is saved only at a checkpoint, such as the prompt's end.
    assert counted(heir, "hit_tokens", tier="files") >= (700 if cache == "dense" else 592)


def evict(cluster, rank):
    """Sends the rank enough other text to empty its cache."""
    rank_state = cluster.rank_state(rank)
    for token in (48, 49):
        yield from ask(cluster, [token] * 600)
    yield cluster.until(lambda: rank_state.payload.tiers[0].size >= 150 * 1024, "the router knows")
    yield cluster.sleep(0.5)


@scripted
def test_a_prompt_goes_to_the_rank_that_has_it_in_host_memory(cluster):
    tiers = TierSettings(host_bytes=2**20)
    (first,) = yield from cluster.start("mixed", blocks=160, tiers=tiers)
    yield from ask(cluster, HUGE)
    yield from evict(cluster, first)
    spare = cluster.add_rank("mixed", name="a-spare", blocks=160, tiers=tiers)
    yield cluster.settled()
    yield cluster.probed(first, spare)
    assert (yield from ask(cluster, HUGE)) == 596
    assert cluster.clients[-1].request.route["prefill"] == first.id


@pytest.mark.parametrize("cache", ["dense", "hybrid"])
@scripted
def test_a_rank_with_no_tiers_pulls_from_another_ranks_tier(cluster, cache):
    (holder,) = yield from cluster.start("mixed", blocks=160, cache=cache, tiers=TierSettings(host_bytes=2**20))
    yield from ask(cluster, HUGE)
    yield from evict(cluster, holder)
    cluster.add_rank("prefill", blocks=160, cache=cache, page_seconds=1e-4)
    holder.handle(lambda: holder.scheduler.set_role(Role.DECODE))
    yield cluster.settled()
    yield cluster.sleep(1)
    assert (yield from ask(cluster, HUGE, 1)) >= 592
    assert cluster.clients[-1].request.route["prefill"] != holder.id
    assert counted(holder, "hit_tokens", tier="host") >= 592


@scripted
def test_a_router_expects_a_hit_on_any_rank_that_shares_the_folder(cluster):
    rank, _ = yield from warm_folder(cluster, HUGE, blocks=160)
    yield cluster.sleep(1)
    client = cluster.submit(HUGE)
    yield cluster.phase(rank, client, Phase.PULLING)
    assert cluster.task(rank, client).order.cached == 576
    yield cluster.done()


@scripted
def test_what_routers_hear_is_bounded_however_much_the_folder_holds(cluster, monkeypatch):
    rank, disk = yield from warm_folder(cluster, HUGE, blocks=160)
    size = len(encode(rank.core.payload()))
    monkeypatch.setattr(folder, "MAX_KNOWN", 1000)
    (model, name), file = next(iter(disk.files.items()))
    disk.files |= {(model, name._replace(digest=number.to_bytes(7) * 4, end=64)): file for number in range(20_000)}
    rank = cluster.restart(rank)
    news = cluster.hold_next(CacheChanged, lambda change: change.tiers)
    yield news.caught
    news.deliver()
    assert len(news.message.tiers["files"].added) == 1000
    assert len(encode(rank.core.payload())) <= size + 8
    yield cluster.settled()
    assert (yield from ask(cluster, HUGE)) == 596


def reset(cluster, rank):
    answer = cluster.hold_next(Reply, lambda reply: reply.task_id == "reset")
    rank.handle(lambda: rank.core.on_reset((cluster.router.address.encode(),), ResetPrefixCache("reset")))
    yield answer.caught
    return answer.message


@pytest.mark.parametrize("events", [0, 3, 10, 30])
@scripted
def test_a_reset_leaves_nothing_of_the_copies_that_were_under_way(cluster, events):
    (rank,) = yield from cluster.start("mixed", tiers=TierSettings(host_bytes=2**20, folder="disk"))
    (disk := cluster.disks["disk"]).speed = 50e3
    yield from ask(cluster, LONG)
    for _ in range(events):
        yield
    assert (yield from reset(cluster, rank)).result is True
    assert not disk.files
    yield cluster.sleep(2)
    assert not disk.files
    assert [tier.size for tier in rank.core.payload().tiers] == [0, 0]
    assert (yield from ask(cluster, LONG)) == 0


@scripted
def test_files_that_a_reset_could_not_delete_are_not_read_and_go_once_they_can(cluster):
    rank, disk = yield from warm_folder(cluster)
    disk.refuses = Fault.IO
    assert "could not delete" in (yield from reset(cluster, rank)).error
    assert (yield from ask(cluster, LONG[:50])) == 0
    disk.refuses = None
    yield cluster.until(lambda: len(disk.files) == 12, "only the new prompt's files are left")
