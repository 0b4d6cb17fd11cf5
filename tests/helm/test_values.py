"""What values turn into, and which are refused."""

import base64
import json
import re

import pytest
import typer.main
import yaml

from baton.cli import app
from baton.options.spelling.vllm_flags import RENAMED
from router.tenants.file import digest, parse_tenants
from tests.helm.chart import CHART, EXAMPLES, MONITORING, Failed, render, require, run


def chat(**pools):
    return {"models": {"chat": {"source": "org/chat", "pools": pools}}}


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def test_the_chart_passes_helms_lint():
    require("helm")
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART)


@pytest.mark.parametrize("example", [{}, *EXAMPLES], ids=lambda path: getattr(path, "stem", "default"))
def test_every_flag_and_variable_is_one_that_the_command_takes(example):
    objects = render(example)
    pods = [each["spec"]["template"] for each in objects.all("Deployment")]
    pods += [each["spec"]["headGroupSpec"]["template"] for each in objects.all("RayCluster")]
    containers = [each for pod in pods for each in pod["spec"]["containers"] if each["name"] != "ray"]
    assert {container["name"] for container in containers} == {"router", "node"}
    for container in containers:
        parameters = typer.main.get_command(app).commands[container["name"]].params
        known = {name for each in parameters for name in (*each.opts, f"BATON_{each.name.upper()}")}
        used = {name for name in variables(container) if name.startswith("BATON_")}
        assert used | {arg.partition("=")[0] for arg in container["args"]} <= known


def test_changing_a_versions_traffic_restarts_only_the_routers():
    def rendered(percent):
        new = {"name": "chat", "source": "org/new", "traffic": percent}
        return render({"models": {"chat": {"source": "org/old"}, "chat-v2": new}})

    before, after = rendered(0), rendered(12.5)
    node = variables(after.pod("chat-v2-mixed")["spec"]["containers"][0])
    assert (node["BATON_SERVED_MODEL_NAME"], node["BATON_MODEL_VERSION"]) == ("chat", "chat-v2")
    routers = [variables(each.pod("router")["spec"]["containers"][0]) for each in (before, after)]
    assert [each["BATON_TRAFFIC"] for each in routers] == ["chat-v2=0", "chat-v2=12.5"]
    assert all(before.pod(pool) == after.pod(pool) for pool in ("chat-mixed", "chat-v2-mixed"))


def test_a_pool_keeps_its_cached_blocks_in_its_own_volume_or_in_that_of_all_pools_or_in_none():
    shared, own = {"persistentVolumeClaim": {"claimName": "kv"}}, {"emptyDir": {"sizeLimit": "40Gi"}}
    values = chat(prefill={}, decode={"kvVolume": own}, mixed={"kvVolume": {}}) | {"nodes": {"kvVolume": shared}}
    found = {}
    for deployment in render(values).all("Deployment"):
        pod = deployment["spec"]["template"]["spec"]
        if folder := variables(container := pod["containers"][0]).get("BATON_KV_DIR"):
            (name,) = (mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == folder)
            (volume,) = (volume for volume in pod["volumes"] if volume.pop("name") == name)
            found[variables(container)["BATON_RANKS"]] = volume
    assert found == {"prefill=1": shared, "decode=1": own}


def test_a_pool_overrides_its_model_which_overrides_nodes():
    values = chat(
        prefill={"gpus": 0, "maxSurge": 0, "flags": {"max-batch": 3, "trust-remote-code": False}}, decode=None
    )
    values["models"]["chat"]["flags"] = {"max-batch": 2, "kv-blocks": 2_000_000}
    flags = {"max-batch": 1, "trust-remote-code": True, "chat-template": "$(HOME): {{ x }}\n"}
    objects = render(values | {"nodes": {"gpus": 2, "flags": flags}})
    (prefill,), (decode,) = (objects.pod(role)["spec"]["containers"] for role in ("prefill", "decode"))

    shared = ["--chat-template=$$(HOME): {{ x }}\n", "--kv-blocks=2000000"]
    assert prefill["args"] == [*shared, "--max-batch=3"]
    assert decode["args"] == [*shared, "--max-batch=2", "--trust-remote-code"]
    assert (prefill["resources"]["limits"], decode["resources"]["limits"]) == ({}, {"nvidia.com/gpu": 2})
    assert objects.pod("decode")["spec"]["tolerations"][0]["key"] == "nvidia.com/gpu"
    surges = [objects.one("Deployment", role)["spec"]["strategy"]["rollingUpdate"] for role in ("prefill", "decode")]
    assert surges == [{"maxSurge": 0, "maxUnavailable": 1}, {"maxSurge": 1, "maxUnavailable": 0}]


def test_a_models_adapters_reach_all_its_pools():
    values = chat(prefill={"flags": {"lora": "own=/own"}}, decode={})
    values["models"]["chat"] |= {"loras": {"sql": "team/sql", "Law": "/law"}, "flags": {"lora-hub": ["team/*"]}}
    objects, shared = render(values), ["--lora=Law=/law", "--lora=sql=team/sql", "--lora-hub=team/*"]
    (prefill,), (decode,) = (objects.pod(role)["spec"]["containers"] for role in ("prefill", "decode"))
    assert (prefill["args"], decode["args"]) == (["--lora=own=/own", *shared], shared)


def test_a_pools_cache_replaces_the_shared_one():
    claim = {"persistentVolumeClaim": {"claimName": "models"}}
    objects = render(chat(prefill={}, decode={"cache": {"emptyDir": {}}}) | {"nodes": {"cache": claim}})
    assert {"name": "cache"} | claim in objects.pod("prefill")["spec"]["volumes"]
    assert {"name": "cache", "emptyDir": {}} in objects.pod("decode")["spec"]["volumes"]


def test_a_models_name_stays_text():
    name = 'org/x", y: {z} #\\'
    objects = render({"models": {"chat": {"source": "org/chat", "name": name}}, "monitoring": MONITORING})
    assert variables(objects.pod("mixed")["spec"]["containers"][0])["BATON_SERVED_MODEL_NAME"] == name
    assert f"model={json.dumps(name)}" in objects.one("PrometheusRule")["spec"]["groups"][0]["rules"][0]["expr"]


def test_each_pod_gets_only_the_secrets_that_it_needs():
    objects = render(chat() | {"secrets": {"existing": "mine"}})

    def keys(name):
        sources = (each.get("valueFrom", {}) for each in objects.pod(name)["spec"]["containers"][0]["env"])
        return {(ref["name"], ref["key"]) for source in sources if (ref := source.get("secretKeyRef"))}

    assert not objects.all("Secret")
    assert keys("router") == {("mine", "cluster-secret"), ("mine", "api-key"), ("mine", "admin-key")}
    assert keys("mixed") == {("mine", "cluster-secret"), ("mine", "hub-token")}


def test_tenants_in_values_become_a_file_that_a_router_reads():
    tenants = {"search": {"keys": ["0123", "<é>"], "weight": 0.5, "tokens_per_minute": 2_000_000}}
    secret = render({"secrets": {"tenants": tenants}}).one("Secret", "tenants")
    read = parse_tenants(base64.b64decode(secret["data"]["tenants.yaml"]))
    assert read.by_key[digest("0123")] == read.by_key[digest("<é>")] == read.by_name["search"]
    assert (read.by_name["search"].weight, read.by_name["search"].tokens_per_minute) == (0.5, 2_000_000)


def test_with_tls_all_that_calls_a_router_uses_https():
    objects = render({"router": {"tlsSecret": "public", "corsOrigins": ["https://a.test"]}, "monitoring": MONITORING})
    pod = objects.pod("router")["spec"]
    (container,) = pod["containers"]
    (source,) = pod["volumes"][1]["projected"]["sources"]
    mounted = {f"{container['volumeMounts'][1]['mountPath']}/{item['path']}" for item in source["secret"]["items"]}
    assert mounted == {variables(container)[name] for name in ("BATON_TLS_CERT", "BATON_TLS_KEY")}
    assert {container[f"{kind}Probe"]["httpGet"]["scheme"] for kind in ("startup", "readiness", "liveness")} == {
        "HTTPS"
    }
    assert objects.one("Pod")["spec"]["containers"][0]["args"][0].startswith("https://")
    monitors = [each["spec"] for each in objects.all("PodMonitor")]
    schemes = {
        each["selector"]["matchExpressions"][0]["operator"]: each["podMetricsEndpoints"][0].get("scheme")
        for each in monitors
    }
    assert schemes == {"NotIn": None, "In": "https"}


def test_routers_share_a_store_by_a_secret_or_one_keeps_its_own_on_a_volume():
    url = "valkey://:secret@valkey:6379"
    objects = render({"store": {"url": url, "days": 0.5, "mib": 2_000_000}})
    (container,), secret = objects.pod("router")["spec"]["containers"], objects.one("Secret", "store")
    (source,) = (each["valueFrom"]["secretKeyRef"] for each in container["env"] if each["name"] == "BATON_STORE")
    assert (source["name"], base64.b64decode(secret["data"][source["key"]])) == (
        secret["metadata"]["name"],
        url.encode(),
    )
    assert [variables(container)[f"BATON_STORE_{name}"] for name in ("DAYS", "MIB")] == ["0.5", "2000000"]

    claim = {"persistentVolumeClaim": {"claimName": "responses"}}
    pod = render({"store": {"volume": claim}, "router": {"replicas": 1}}).pod("router")["spec"]
    (container,) = pod["containers"]
    assert {"name": "store"} | claim in pod["volumes"]
    assert {"name": "store", "mountPath": variables(container)["BATON_STORE"].rstrip("/")} in container["volumeMounts"]


def test_a_flag_may_take_a_map_as_json():
    objects = render(chat() | {"nodes": {"flags": {"default-chat-template-kwargs": {"enable_thinking": False}}}})
    assert (
        '--default-chat-template-kwargs={"enable_thinking":false}'
        in objects.pod("mixed")["spec"]["containers"][0]["args"]
    )


def test_the_network_policy_opens_rank_ports_only_to_this_release():
    objects = render(chat(all={"ranks": {"prefill": 56, "decode": 200}}))
    node, router = objects.pod("all"), objects.pod("router")
    policy = objects.one("NetworkPolicy")["spec"]

    def selects(selector, labels):
        listed = all(labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", ()))
        return listed and selector.get("matchLabels", {}).items() <= labels.items()

    def reaches(labels, port):
        return any(
            any(selects(peer.get("podSelector", {}), labels) for peer in rule["from"])
            and any(
                each["port"] <= port <= each.get("endPort", each["port"])
                for each in rule.get("ports", [{"port": port}])
            )
            for rule in policy["ingress"]
        )

    env = variables(node["spec"]["containers"][0])
    control, handoff = [int(port) for port in env["BATON_CONTROL_PORTS"].split(",")], 40000
    node, router = node["metadata"]["labels"], router["metadata"]["labels"]
    stranger = node | {"app.kubernetes.io/instance": "other"}
    assert selects(policy["podSelector"], node) and not selects(policy["podSelector"], router)
    assert len(control) == 256 and all(reaches(router, port) and not reaches(stranger, port) for port in control)
    assert [reaches(peer, handoff) for peer in (node, router, stranger)] == [True, False, False]
    assert reaches(stranger, int(env["BATON_METRICS_PORT"]))


def test_an_autoscaled_pool_leaves_its_replicas_to_keda():
    objects = render(CHART / "examples/text-gpu.yaml")
    scaler = objects.one("ScaledObject", "both")["spec"]
    assert (scaler["minReplicaCount"], scaler["maxReplicaCount"]) == (1, 4)
    assert "replicas" not in objects.one("Deployment", scaler["scaleTargetRef"]["name"])["spec"]


def test_each_pool_and_the_routers_may_have_an_image_of_their_own():
    digest, other = (f"sha256:{digit * 64}" for digit in "12")
    values = chat(prefill={}, decode={"image": {"tag": "v3"}}, mixed={"image": {"repository": "host:5000/cpu"}})
    values |= {"image": {"registry": "r.test", "tag": "v2"}, "nodes": {"image": {"digest": digest}}}
    objects = render(values | {"router": {"image": {"digest": other}}})
    pods = [objects.pod(name) for name in ("prefill", "decode", "mixed", "router")] + [objects.one("Pod")]
    assert [pod["spec"]["containers"][0]["image"] for pod in pods] == [
        f"r.test/baton-node@{digest}",
        "r.test/baton-node:v3",
        "host:5000/cpu:v2",
        *[f"r.test/baton-router@{other}"] * 2,
    ]


def test_every_kind_of_pod_takes_init_containers_variables_and_a_security_context():
    own = {"name": "own", "image": "busybox", "securityContext": {"runAsNonRoot": False}}
    given = {"initContainers": [{"name": "fetch"}, own], "envFrom": [{"secretRef": {"name": "s3"}}]}
    given["podSecurityContext"] = {"runAsUser": None, "fsGroup": 1000650000}
    pools = {"mixed": {"podSecurityContext": {"runAsGroup": None}}, "decode": {"hosts": 2}}
    objects = render(chat(**pools) | {"nodes": given, "router": given})
    ray = objects.one("RayCluster")["spec"]
    groups = ray["headGroupSpec"], *ray["workerGroupSpecs"]
    for pod in (objects.pod("mixed"), objects.pod("router"), *(group["template"] for group in groups)):
        (main,), security = pod["spec"]["containers"], pod["spec"]["securityContext"]
        inherited = {field: main[field] for field in ("image", "imagePullPolicy", "securityContext")}
        assert pod["spec"]["initContainers"] == [{"name": "fetch"} | inherited, own]
        assert main["envFrom"] == given["envFrom"]
        assert "runAsUser" not in security and (security["fsGroup"], security["runAsNonRoot"]) == (1000650000, True)
    assert "runAsGroup" not in objects.pod("mixed")["spec"]["securityContext"]
    assert "runAsUser" not in objects.one("Pod")["spec"]["securityContext"]


SCALED = {"autoscaling": {"maxReplicas": 2}}
BOTH = {"ranks": {"prefill": 1, "decode": 1}}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (chat(prefil={}), "pools.prefil is not named after a role"),
        (chat(decode={"gpu": 1}), "'gpu' not allowed"),
        (chat(all={"ranks": {"decoder": 1}}), "decoder"),
        (chat(decode={"flags": {"cluster-secret": "x"}}), "flags/cluster-secret"),
        (chat(decode=SCALED), "set monitoring.prometheusUrl"),
        (chat(decode=SCALED | {"replicas": 3}) | {"monitoring": MONITORING}, "decode.replicas is 3"),
        (chat(decode=SCALED | {"hosts": 2}) | {"monitoring": MONITORING}, "can't autoscale"),
        (chat(vae=SCALED) | {"monitoring": MONITORING}, "no prefill, decode, denoise or mixed rank"),
        (chat(decode={"gpus": 2, "flags": {"tp": 2, "pp": "2"}}), "decode shards a rank among 4 workers.* has 2"),
        (chat(decode={"gpus": 1, "flags": {"ep": [1, 2]}}), "Set its gpus to 2"),
        (chat(decode={"gpus": 4, "flags": {"dp-attention": 4, "cp": 2, "moe-dp": 2}}), "Set its gpus to 8"),
        (chat(decode={"gpus": 8, "hosts": 2, "flags": {"dp-attention": 16, "ep": 2}}), "32 workers in all"),
        (chat(denoise={"gpus": 2, "flags": {"cp": 2, "cfg-parallel": 2}}), "Set its gpus to 4"),
        (chat(decode={"gpus": 1, "env": [{"name": "BATON_TP", "value": "8"}]}), "Set its gpus to 8"),
        (chat(decode={"gpus": 2, "flags": {"devices": "cuda:0,cuda:2"}}), "names cuda:2 in devices"),
        (chat(all=BOTH | {"hosts": 2, "gpus": 4, "flags": {"tp": 8}}), "16 workers in all.* have 8"),
        (chat(decode={"gpus": 2, "flags": {"tensor-parallel-size": 2, "pp-size": 2}}), "Set its gpus to 4"),
        (chat(decode={"gpus": 2, "flags": {"dp": 4, "tp": 2, "enable-expert-parallel": True}}), "Set its gpus to 8"),
        (chat(decode={"gpus": 2, "flags": {"dp": 4, "tp": 8, "enable-dp-attention": True}}), "Set its gpus to 8"),
        (chat(decode={"gpus": 2, "flags": {"data-parallel-size": 2}}), "more than its ranks"),
        (chat(decode={"gpus": 2, "flags": {"device-ids": "0,2"}}), "names cuda:2 in devices"),
        ({"models": {"chat": {}}}, "source"),
        ({"secrets": {"clusterSecret": "short"}}, "clusterSecret"),
        ({"secrets": {"existing": "mine", "apiKey": "key"}}, "would be ignored"),
        ({"secrets": {"tenants": {"a": {"wieght": 2}}}}, "wieght"),
        ({"secrets": {"tenants": {"a": {}}}, "router": {"tenantsSecret": "mine"}}, "would be ignored"),
        ({"router": {"flags": {"admin-key": "x"}}}, "flags/admin-key"),
        ({"router": {"flags": {"store": "x"}}}, "flags/store"),
        ({"store": {"volume": {"emptyDir": {}}}}, "serves one router"),
        ({"store": {"url": "valkey://a", "existingSecret": "b"}}, "only one of"),
        ({"store": {"volume": {"emptyDir": {}}}, "router": SCALED | {"replicas": 1}}, "serves one router"),
        ({"router": SCALED | {"replicas": 3}}, "router.replicas is 3"),
        (chat(decode={"image": {"digest": "abc"}}), "image/digest"),
        (chat(decode={"image": {"repository": "host:5000/node:v2"}}), "image/repository"),
        ({"httpRoute": {"enabled": True}}, "must name a Gateway"),
    ],
)
def test_a_mistake_is_named_before_anything_is_installed(values, complaint):
    with pytest.raises(Failed, match=complaint):
        render(values)


def test_layouts_that_fit_their_gpus_are_taken():
    pools = {
        "sharing": BOTH | {"gpus": 1},
        "sharded-and-sharing": BOTH | {"gpus": 2, "flags": {"tp": 2, "ep": 2}},
        "never-sharded": {"ranks": {"encode": 1, "vae": 1}, "gpus": 1, "flags": {"cp": 4}},
        "cpus": BOTH | {"flags": {"tp": 4}},
        "cpus-by-choice": BOTH | {"gpus": 1, "flags": {"tp": 4, "devices": "cpu"}},
        "own-ray-cluster": BOTH | {"gpus": 1, "flags": {"tp": 4, "launcher": "ray"}},
        "own-limit": BOTH | {"gpus": 1, "flags": {"tp": 4}, "resources": {"limits": {"nvidia.com/gpu": "4"}}},
        "vllms-ray": BOTH | {"gpus": 1, "flags": {"tp-size": 4, "distributed-executor-backend": "ray"}},
        "vllms-replicas": {"ranks": {"mixed": 2}, "gpus": 2, "flags": {"data-parallel-size": 2}},
        "replicas-for-its-ranks": BOTH | {"gpus": 2, "flags": {"data-parallel-size": 2}},
        "unread-variable": {"ranks": {"mixed": 1}, "env": [{"name": "BATON_DATA_PARALLEL_SIZE", "value": "2"}]},
        "sglangs-replicas": BOTH | {"gpus": 8, "flags": {"tp": 8, "ep": 8, "dp": 8, "enable-dp-attention": True}},
        "hosts": BOTH | {"hosts": 2, "gpus": 4, "flags": {"tp": 4}},
    }
    objects = render(chat(**pools))
    assert len(objects.all("Deployment") + objects.all("RayCluster")) == len(pools) + 1  # and the router


def test_the_chart_knows_every_other_name_of_the_flags_that_it_counts():
    counted = {"tp", "pp", "ep", "cp", "cfg-parallel", "dp-attention", "data-parallel-size", "devices", "launcher"}
    spellings = yaml.safe_load((CHART / "files/spellings.yaml").read_text())
    assert spellings == {theirs: ours for theirs, ours in RENAMED.items() if ours in counted}


def test_a_gpu_pod_insists_on_its_gpus_and_can_write_shared_memory_and_compiled_kernels():
    pod = render(CHART / "examples/text-gpu.yaml").pod("both")["spec"]
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert variables(container)["BATON_DEVICES"] == "cuda" and container["args"] == []
    assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}
    # Triton and FlashInfer cache under HOME, and torch.compile under /tmp.
    assert "emptyDir" in mounted[variables(container)["HOME"]] and "emptyDir" in mounted["/tmp"]


def test_the_manual_names_every_value():
    manual = (CHART.parent / "docs/kubernetes.md").read_text()
    for section, content in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        for name in (section, *(content if isinstance(content, dict) else ())):
            assert re.search(rf"[`.]{name}[`.]", manual), name
