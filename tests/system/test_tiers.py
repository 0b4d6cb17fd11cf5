"""Tiers on real ranks, through a restart under another sharding."""

import json
import signal
import stat

from tests.processes import serve, until
from tests.released import released_files
from tests.system.calls import stream, together

FIRST, SECOND, THIRD = ([(index * step) % 230 + 3 for index in range(700)] for step in (37, 41, 43))
WHOLE_BLOCKS = 688
FLAGS = ("--served-model-name", "tiny", "--ranks", "mixed=1", "--kv-blocks", 48, "--speculate", "off")


def ask(server, prompt, **extras):
    """The tokens, and how many of the prompt's each tier gave."""

    def hits():
        return {tier: server.metric("baton_rank_tier_hit_tokens_total", tier=tier) for tier in ("host", "files")}

    before, tokens = hits(), stream(server, prompt, max_tokens=8, temperature=0, **extras)[0]
    return tokens, {tier: count - before[tier] for tier, count in hits().items() if count > before[tier]}


def test_replicas_and_stripes_save_their_blocks_and_get_them_back(tiny, tmp_path):
    flags = "--dp-attention", 2, "--cp", 2, "--kv-blocks", 100, "--kv-dir", tmp_path, "--kv-host-gib", 0.05
    with serve(tiny, *FLAGS, *flags) as server:
        server.started()
        answers = together(lambda prompt: ask(server, prompt)[0], [FIRST, SECOND])  # each replica has room for one
        together(lambda prompt: ask(server, prompt), [THIRD, THIRD[::-1], FIRST[::-1]])
        assert together(lambda prompt: ask(server, prompt)[0], [FIRST, SECOND]) == answers
        assert server.metric("baton_rank_tier_hit_tokens_total") >= WHOLE_BLOCKS - 64
        assert server.metric("baton_rank_tier_faults_total") == 0
        server.until_idle()


def test_a_prefix_comes_back_from_host_memory_and_then_from_files_on_a_rank_of_another_layout(tiny, tmp_path):
    folder = tmp_path / "new folder" / "kv"
    with serve(tiny, *FLAGS, "--kv-host-gib", 0.01, env={"BATON_KV_DIR": str(folder)}) as server:
        server.started()
        (first, hits), (second, _) = ask(server, FIRST), ask(server, SECOND)  # the cache has room for only one
        assert not hits
        tokens, hits = ask(server, FIRST)
        assert tokens == first
        assert hits["host"] >= WHOLE_BLOCKS - 64
        assert ask(server, SECOND, cache_salt="another") == (second, {})
        third, _ = ask(server, THIRD)
        server.process.send_signal(signal.SIGTERM)
        assert server.wait() == 0

    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (folder, *folder.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert len(list(folder.rglob("*.kv"))) == 4 * 44
    (notes := next(folder.rglob("*.kv")).with_name("notes.txt")).write_text("not Baton's")

    with serve(tiny, *FLAGS, "--kv-dir", folder, "--tp", 2, "--kernels", "torch") as server:
        server.started()
        assert ask(server, THIRD) == (third, {"files": WHOLE_BLOCKS})

        for path in folder.rglob("*-320.kv"):
            path.write_bytes(path.read_bytes()[:-1])
        assert ask(server, FIRST) == (first, {"files": 304})
        assert server.metric("baton_rank_tier_faults_total", tier="files", cause="damaged") == 1

        def shown():
            return json.loads(server.http("/status")[1])["ranks"][0]["tiers"]

        assert [tier["name"] for tier in until(lambda: shown()[0]["size"] and shown(), "the page shows it")] == [
            "files"
        ]
        assert server.metric("baton_payload_tier_healthy", tier="files") == 1

        assert json.loads(server.http("/reset_prefix_cache", {})[1])["success"]
        assert list(notes.parent.iterdir()) == [notes]
        assert ask(server, FIRST) == (first, {})

        # What the two workers write is whole too.
        ask(server, SECOND)
        tokens, hits = ask(server, FIRST)
        assert tokens == first
        assert hits["files"] >= WHOLE_BLOCKS - 64
        server.until_idle()


def test_the_files_of_a_release_give_hits_after_an_upgrade(tiny, tmp_path):
    released = {"cwd": released_files("bb28f90", tmp_path), "env": {"PYTHONPATH": str(tmp_path)}}
    with serve(tiny, *FLAGS, "--kv-dir", tmp_path / "kv", **released) as server:
        tokens, _ = ask(server.started(), FIRST)
        server.process.send_signal(signal.SIGTERM)
        assert server.wait() == 0
    with serve(tiny, *FLAGS, "--kv-dir", tmp_path / "kv") as server:
        assert ask(server.started(), FIRST) == (tokens, {"files": WHOLE_BLOCKS})
