"""LoRA adapters on an image model: slots on the ranks that need them, placement, and recovery."""

from adapter.messages import Checkpoint, Claim, GetPayload, Reply
from adapter.roles import Stage
from adapter.work import ImageWork
from tests.scripted.runtime import scripted
from tests.scripted.test_lora import add_rank, served
from tests.scripted.toys import image_reference


def add_ranks(cluster, *roles, **options):
    ranks = [add_rank(cluster, role, "abc", model="image", **options) for role in roles]
    for rank in ranks:
        rank.core.catalog.of_pipeline = True
    return ranks


def draw(cluster, name, seed=0, steps=30):
    digest = served(cluster.router).get(name, "")
    client = cluster.submit_work(ImageWork("a cat", 64, 64, steps, seed, lora=digest), name)
    client.expected = lambda: [image_reference(client.work, digest or 0)]
    return client


@scripted
def test_images_share_a_step_only_with_those_of_their_adapter(cluster):
    _, denoise, vae = add_ranks(cluster, "encode", "denoise", "vae")
    yield from cluster.start()
    clients = [draw(cluster, name, seed) for seed, name in enumerate(["a", "b", "image"] * 2)]
    yield cluster.done()
    assert all(client.right for client in clients) and not vae.paged
    batches = {tuple(row.work.lora for row in step.rows) for step in denoise.device.steps}
    assert {("A", "A"), ("B", "B"), ("", "")} <= batches and all(len(set(batch)) == 1 for batch in batches)


@scripted
def test_more_adapters_than_slots_take_turns(cluster):
    add_ranks(cluster, "encode", "denoise", "vae", lora_slots=1)
    yield from cluster.start()
    clients = [draw(cluster, name, seed) for seed, name in enumerate("abcabcaaa")]
    yield cluster.done()
    assert all(client.right for client in clients)


@scripted
def test_an_image_goes_to_the_denoiser_that_has_its_adapter_loaded(cluster):
    ranks = add_ranks(cluster, "encode", "denoise", "denoise", "vae")
    yield from cluster.start()
    for names in ("ab", "b", "a", "a", "b"):
        for name in names:
            draw(cluster, name)
        yield cluster.done()
    assert sorted(rank.paged for rank in ranks[1:3]) == [["A"], ["B"]]


@scripted
def test_an_image_resumes_with_its_adapter_when_its_denoiser_dies(cluster):
    ranks = add_ranks(cluster, "encode", "denoise", "denoise", "vae")
    yield from cluster.start()
    saved, client = cluster.hold_next(Checkpoint), draw(cluster, "b")
    yield saved.caught
    saved.deliver()
    first, second = sorted(ranks[1:3], key=lambda rank: not rank.paged)
    first.kill()
    yield cluster.done()
    assert client.right and second.paged == ["B"]
    assert 0 < sum(step.stage is Stage.DENOISE for step in second.device.steps) < 30


@scripted
def test_a_router_that_cannot_name_an_images_adapter_hears_of_none(cluster):
    [rank] = add_ranks(cluster, "mixed")
    yield from cluster.start()
    answer = cluster.hold_next(Reply, lambda reply: reply.task_id == "old")
    cluster.world.send(cluster.router.address, rank.address, GetPayload("old", Claim(catalog_version=0)))
    yield answer.caught
    assert answer.message.report.catalog is None and set(served(cluster.router)) == set("abc")
