"""The Helm chart and the plain manifests. No cluster runs them, so these tests read the objects."""

import base64
import functools
import importlib
import json
import math
import re

import pytest
import yaml
from vllm.entrypoints.cli.serve import ServeSubcommand

from tests.support.chart import (
    CHART,
    CHECKOUT,
    RefusedError,
    arguments_of,
    container,
    of_kind,
    pods,
    render,
    the,
    variables_of,
)
from tests.support.kubernetes_api import cluster_with
from tests.support.monitoring import ADAPTER, ALERTS, DASHBOARD
from tests.support.pictures import as_part, drawn, picture_site, png
from vllm_neuron.compat import versions
from vllm_neuron.machine.instances import INSTANCES

EXAMPLES = {path.stem: path for path in (CHART.parent / "examples").glob("*.yaml")}
PIPELINE = {"stages": 4, "hosts": 2}
SCHEDULER = {"schedulerName": "default-scheduler"}
EVERYTHING = {
    "image": {"repository": "registry.invalid/a", "tag": "1.10", "pullSecrets": ["pull"]},
    "env": {"A": 1},
    "envFrom": [{"configMapRef": {"name": "more"}}],
    "hubToken": {"value": "hub"},
    "apiKey": {"value": "api"},
    "compile": {"tolerations": [{"operator": "Exists"}]},
    "nodeSelector": {"pool": "a"},
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
    ],
    "priorityClassName": "high",
    "mediaDomains": ["images.example"],
    **SCHEDULER,
    "rollout": {"maxUnavailable": "25%"},
    "probes": {"readinessPath": "/health_generate"},
    "autoscaling": {"enabled": True, "target": 0.5},
    "service": {"type": "LoadBalancer", "annotations": {"a": "1"}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "alerts": {"enabled": True, "labels": {"release": "prometheus"}},
    "dashboard": {"enabled": True},
    "podLabels": {"team": "a", "app.kubernetes.io/component": "other"},
    "podAnnotations": {"a": "b"},
    "volumes": [{"name": "adapters", "emptyDir": {}}],
    "volumeMounts": [{"name": "adapters", "mountPath": "/adapters"}],
}
SETUPS = ["plain", *sorted(EXAMPLES), "everything", "everything-upgraded-pipeline"]
# What a LeaderWorkerSet gives to the second pod of a group.
GROUP = {"LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "demo-group-0.demo-group.default"}


@functools.cache
def objects_of(setup):
    if setup == "plain":
        files = (CHECKOUT / "docker" / "kubernetes").glob("*.yaml")
        return [each for file in files for each in yaml.safe_load_all(file.read_text())]
    if setup in EXAMPLES:
        return render("--values", EXAMPLES[setup])
    if setup == "everything":  # YAML would read this name as a boolean.
        return render(release="no", **EVERYTHING)
    return render("--is-upgrade", pipeline=PIPELINE, **EVERYTHING)


@pytest.fixture(params=SETUPS)
def objects(request):
    return objects_of(request.param)


def parse(words):
    """Returns what vLLM makes of the arguments. Only its newest release has --shutdown-timeout."""
    parser = versions.argument_parser()()
    serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    if "--shutdown-timeout" not in serve._option_string_actions:
        words = [each for each in words if not each.startswith("--shutdown-timeout=")]
    return parser.parse_args(["serve", *words])


def selected(selector, objects):
    """Returns the roles of the pods that a label selector matches."""
    return {
        role
        for role, pod in pods(objects).items()
        for labels in [pod.get("metadata", {}).get("labels", {})]
        if selector["matchLabels"].items() <= labels.items()
        and all(
            labels[rule["key"]] in rule["values"] for rule in selector.get("matchExpressions", [])
        )
    }


def serving(objects):
    return {role: pod for role, pod in pods(objects).items() if role != "compile"}


def workload(objects):
    (found,) = of_kind(objects, "Deployment") + of_kind(objects, "LeaderWorkerSet")
    return found


def sources(pod):
    return {each["name"]: each.get("valueFrom") for each in container(pod)["env"]}


def pause(pod):
    command, seconds = container(pod)["lifecycle"]["preStop"]["exec"]["command"]
    assert command == "sleep"
    return int(seconds)


def chips(pod):
    return container(pod)["resources"].get("limits", {}).get("aws.amazon.com/neuron", 0)


def test_the_schemas_of_kubernetes_accept_it(objects):
    validator = pytest.importorskip("kubernetes_validate", reason="`make lint` installs it")
    custom = "LeaderWorkerSet", "ServiceMonitor", "PrometheusRule"
    checked = [each for each in objects if each["kind"] not in custom]
    if of_kind(objects, "LeaderWorkerSet"):
        checked += [{"apiVersion": "v1", "kind": "Pod", **pod} for pod in serving(objects).values()]
    assert len(checked) > 5
    for each in checked:
        assert validator.validate(each, validator.latest_version(), strict=True)


def test_every_reference_leads_somewhere(objects):
    named = {(each["kind"], each["metadata"]["name"]) for each in objects}
    assert len(named) == len(objects)
    for pod in pods(objects).values():
        assert ("ServiceAccount", pod["spec"]["serviceAccountName"]) in named
        volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
        mounts = {
            each["mountPath"]: volumes[each["name"]] for each in container(pod)["volumeMounts"]
        }
        assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
        if claim := mounts["/cache"].get("persistentVolumeClaim"):
            assert ("PersistentVolumeClaim", claim["claimName"]) in named
        else:
            size = mounts["/cache"]["emptyDir"]["sizeLimit"]
            assert container(pod)["resources"]["requests"]["ephemeral-storage"] == size
        assert pod["spec"]["enableServiceLinks"] is False
        assert pod["spec"]["securityContext"]["runAsNonRoot"] is True
    for scaler in of_kind(objects, "HorizontalPodAutoscaler"):
        scaled = workload(objects)
        wanted = {key: scaled[key] for key in ("apiVersion", "kind")}
        assert scaler["spec"]["scaleTargetRef"] == wanted | {"name": scaled["metadata"]["name"]}
        assert "replicas" not in scaled["spec"]  # Or each upgrade would undo the autoscaler's work.


def test_selectors_find_the_right_pods(objects):
    service = the(objects, "Service")
    assert selected({"matchLabels": service["spec"]["selector"]}, objects) == {"server"}
    budget = the(objects, "PodDisruptionBudget")["spec"]
    assert selected(budget["selector"], objects) == set(serving(objects))
    for deployment in of_kind(objects, "Deployment"):
        assert selected(deployment["spec"]["selector"], objects) == {"server"}
    (port,) = service["spec"]["ports"]
    listening = container(pods(objects)["server"])["ports"]
    assert listening == [{"name": port["targetPort"], "containerPort": 8000}]
    for monitor in of_kind(objects, "ServiceMonitor"):
        wanted = monitor["spec"]["selector"]["matchLabels"]
        assert wanted.items() <= service["metadata"]["labels"].items()
        assert [each["port"] for each in monitor["spec"]["endpoints"]] == [port["name"]]


def test_two_releases_keep_apart():
    budget = the(render(release="other"), "PodDisruptionBudget")
    assert selected(budget["spec"]["selector"], render()) == set()


def test_only_servers_take_chips_and_only_on_inf2_and_trn1(objects):
    assert chips(pods(objects)["compile"]) == 0
    for pod in serving(objects).values():
        affinity = pod["spec"]["affinity"]["nodeAffinity"]
        (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        (rule,) = term["matchExpressions"]
        assert (rule["key"], rule["operator"]) == ("node.kubernetes.io/instance-type", "In")
        assert set(rule["values"]) <= set(INSTANCES)
        assert 0 < 2 * chips(pod) <= max(INSTANCES[name].cores for name in rule["values"])
        assert variables_of(pod)["VLLM_NEURON_DISABLE_WARMUP_COMPILE"] == "1"


def test_the_default_instances_are_those_that_the_package_knows():
    assert set(yaml.safe_load((CHART / "values.yaml").read_text())["instanceTypes"]) == set(
        INSTANCES
    )


def rollout(objects):
    spec = workload(objects)["spec"]
    steps = spec.get("strategy", {}).get("rollingUpdate")
    steps = steps or spec["rolloutStrategy"]["rollingUpdateConfiguration"]
    return steps["maxSurge"], steps["maxUnavailable"]


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ({}, (1, 0)),
        ({"replicas": 2}, (0, 1)),
        ({"replicas": 2, "autoscaling": {"enabled": True}}, (1, 0)),
        ({"autoscaling": {"enabled": True, "minReplicas": 2}}, (0, 1)),
        ({"pipeline": PIPELINE, **SCHEDULER}, (1, 0)),
        ({"rollout": {"maxUnavailable": 1}}, (0, 1)),
        ({"rollout": {"maxSurge": 0}}, (0, 1)),
        ({"replicas": 4, "rollout": {"maxUnavailable": 0}}, (1, 0)),
        ({"replicas": 4, "rollout": {"maxSurge": "50%"}}, ("50%", 0)),
        ({"rollout": {"maxSurge": 2, "maxUnavailable": "25%"}}, (2, "25%")),
    ],
)
def test_a_rollout_keeps_a_server_and_needs_spare_chips_only_for_a_single_one(values, wanted):
    assert rollout(render(**values)) == wanted


def test_the_plain_manifests_have_the_charts_defaults():
    plain, chart = objects_of("plain"), render(autoscaling={"enabled": True})
    assert rollout(plain) == rollout(chart)
    scalers = [the(each, "HorizontalPodAutoscaler")["spec"] for each in (plain, chart)]
    assert scalers[0]["metrics"] == scalers[1]["metrics"]
    for role, pod in pods(chart).items():
        assert container(pod)["resources"] == container(pods(plain)[role])["resources"]


@pytest.mark.parametrize(
    ("load", "waiting", "wanted"), [(1, 0, 9), (0.7, 0, 6), (0.2, 0, 2), (0.1, 8, 12)]
)
def test_the_autoscaler_shrinks_only_a_fleet_that_has_room(load, waiting, wanted):
    """For six replicas, by Kubernetes's formula. test_alerts.py checks the metrics' queries."""
    seen = {"vllm_load": load, "vllm_requests_waiting": waiting}
    assert seen.keys() == ADAPTER.keys()
    metrics = the(objects_of("autoscaled"), "HorizontalPodAutoscaler")["spec"]["metrics"]
    ratios = [
        seen[each["pods"]["metric"]["name"]] / float(each["pods"]["target"]["averageValue"])
        for each in metrics
    ]
    assert math.ceil(6 * max(ratios)) == wanted


def test_the_chart_ships_the_dashboard_and_the_alerts_of_its_own_release():
    objects = objects_of("everything")
    shipped = the(objects, "ConfigMap")
    assert shipped["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert json.loads(shipped["data"]["vllm-neuron.json"]) == DASHBOARD
    rules = the(objects, "PrometheusRule")
    assert rules["metadata"]["labels"]["release"] == "prometheus"
    ours = f'job="{the(objects, "Service")["metadata"]["name"]}", namespace="default"'
    assert rules["spec"] == yaml.safe_load(ALERTS.read_text().replace('job="vllm-neuron"', ours))


def sizes(objects):
    server, job = (container(pods(objects)[role])["resources"] for role in ("server", "compile"))
    claim = the(objects, "PersistentVolumeClaim")["spec"]["resources"]
    return server["requests"], job["requests"]["memory"], claim["requests"]["storage"]


def test_sizes_follow_the_cores_unless_they_are_given(tmp_path):
    small, large = render(), {"flags": {"tensor-parallel-size": 24}, **SCHEDULER}
    assert sizes(small) == ({"cpu": "3", "memory": "12Gi"}, "64Gi", "100Gi")
    assert sizes(render(**large)) == ({"cpu": "36", "memory": "144Gi"}, "192Gi", "768Gi")
    given = render(
        resources={"requests": {"cpu": "5"}, "limits": {"memory": "9Gi"}},
        compile={"resources": {"requests": {"memory": "7Gi"}}},
        cache={"size": "1Ti"},
        **large,
    )
    assert sizes(given) == ({"cpu": "5"}, "7Gi", "1Ti")
    with cluster_with(small, tmp_path) as options:
        assert sizes(render(*options, **large))[2] == "100Gi"


def test_a_pod_lives_until_its_requests_have_finished(objects):
    server = pods(objects)["server"]
    (timeout,) = re.findall(r"--shutdown-timeout=(\d+)", " ".join(container(server)["args"]))
    drained = pause(server) + int(timeout)
    assert 0 < pause(server) < drained < server["spec"]["terminationGracePeriodSeconds"]
    if follower := pods(objects).get("follower"):
        assert drained <= pause(follower) < follower["spec"]["terminationGracePeriodSeconds"]


def test_the_plain_job_and_server_read_the_same_flags(tmp_path):
    objects = objects_of("plain")
    (text,) = filter(
        None, (each["data"].get("flags.yaml") for each in of_kind(objects, "ConfigMap"))
    )
    (file := tmp_path / "flags.yaml").write_text(text)
    job, server = (container(pods(objects)[role]) for role in ("compile", "server"))
    built, served = (
        parse([each.replace("/etc/vllm/flags.yaml", str(file)) for each in words])
        for words in (job["command"][2:], server["args"])
    )
    assert built.model == yaml.safe_load(text)["model"]
    assert vars(built) | {"shutdown_timeout": 0} == vars(served) | {"shutdown_timeout": 0}
    assert served.allowed_media_domains == ["n/a"]
    assert served.tensor_parallel_size == 2 * chips(pods(objects)["server"])


def test_without_draining():
    server = container(pods(render(drain={"pauseSeconds": 0, "finishSeconds": 0}))["server"])
    assert "lifecycle" not in server
    assert server["args"] == [
        "a/model",
        "--tensor-parallel-size=2",
        "--allowed-media-domains",
        "n/a",
    ]


@pytest.mark.parametrize("setup", ["plain", "autoscaled", "everything"])
def test_the_job_has_the_token_and_only_servers_have_the_key(setup):
    job, server = (sources(pods(objects_of(setup))[role]) for role in ("compile", "server"))
    assert job["HF_TOKEN"] == server["HF_TOKEN"]
    assert set(job["HF_TOKEN"]) == set(server["VLLM_API_KEY"]) == {"secretKeyRef"}
    assert "VLLM_API_KEY" not in job


def secret_behind(objects, role, variable):
    reference = sources(pods(objects)[role])[variable]["secretKeyRef"]
    secrets = {each["metadata"]["name"]: each for each in of_kind(objects, "Secret")}
    secret = secrets[reference["name"]]
    return secret["metadata"], base64.b64decode(secret["data"][reference["key"]]).decode()


def test_secrets():
    assert not {"HF_TOKEN", "VLLM_API_KEY"} & set(sources(pods(render())["server"]))
    mine = render(hubToken={"existingSecret": "mine", "key": "k"})
    assert sources(pods(mine)["server"])["HF_TOKEN"] == {
        "secretKeyRef": {"name": "mine", "key": "k"}
    }
    assert not of_kind(mine, "Secret")
    made = render(apiKey={"value": "first-key"})
    assert secret_behind(made, "server", "VLLM_API_KEY")[1] == "first-key"
    assert "first-key" not in str(made)


@pytest.mark.parametrize("options", [(), ("--is-upgrade",)])
def test_nothing_but_a_secret_depends_on_the_secrets(options):
    first, second = (
        [each for each in made if each["kind"] != "Secret"]
        for text in "ab"
        for made in [render(*options, apiKey={"value": text}, hubToken={"value": text})]
    )
    assert first == second


def test_an_upgrade_restarts_the_servers_only_for_a_new_secret(tmp_path):
    def secrets(key, token):
        return {"apiKey": {"value": key}, "hubToken": {"value": token}}

    # To `helm template` every revision is 1, so the cluster's objects are given another.
    installed = render(**secrets("key", "token"))
    for each in the(installed, "Secret"), pods(installed)["server"]:
        assert each["metadata"]["annotations"] == {"revision/apiKey": "1", "revision/hubToken": "1"}
        each["metadata"]["annotations"] = {"revision/apiKey": "7", "revision/hubToken": "5"}
    with cluster_with(installed, tmp_path) as options:
        same, new_key, new_token = (
            render(*options, **secrets(*each))
            for each in (("key", "token"), ("new", "token"), ("key", "new"))
        )
    for kind in "Deployment", "Secret":
        assert of_kind(same, kind)[0] == the(installed, kind)
    for objects, key, token in (new_key, "1", "5"), (new_token, "7", "1"):
        for each in of_kind(objects, "Secret")[0], pods(objects)["server"]:
            wanted = {"revision/apiKey": key, "revision/hubToken": token}
            assert each["metadata"]["annotations"] == wanted


def test_an_upgrade_compiles_before_it_touches_the_servers():
    assert "annotations" not in the(render(), "Job")["metadata"]
    upgrade = render("--is-upgrade", hubToken={"value": "new"})
    hook = the(upgrade, "Job")["metadata"]["annotations"]
    metadata, token = secret_behind(upgrade, "compile", "HF_TOKEN")
    assert hook["helm.sh/hook"] == metadata["annotations"]["helm.sh/hook"] == "pre-upgrade"
    assert int(metadata["annotations"]["helm.sh/hook-weight"]) < 0
    assert token == "new"
    assert "helm.sh/hook" not in secret_behind(upgrade, "server", "HF_TOKEN")[0]["annotations"]
    at_once = render("--is-upgrade", compile={"beforeUpgrade": False})
    assert the(at_once, "Job") == the(render(), "Job")


def test_a_job_that_changes_has_another_name():
    first, scaled, other = (
        the(render(**values), "Job")["metadata"]["name"]
        for values in ({}, {"replicas": 3}, {"flags": {"max-num-seqs": 3}})
    )
    assert first == scaled != other


def test_servers_that_compile_for_themselves():
    objects = render(compile={"enabled": False, "inServers": True}, cache={"persistent": False})
    assert set(pods(objects)) == {"server"}
    assert "VLLM_NEURON_DISABLE_WARMUP_COMPILE" not in variables_of(pods(objects)["server"])


def test_a_claim_and_an_account_of_the_users():
    objects = render(cache={"existingClaim": "mine"}, serviceAccount={"existing": "mine"})
    assert not of_kind(objects, "PersistentVolumeClaim") + of_kind(objects, "ServiceAccount")
    for pod in pods(objects).values():
        assert pod["spec"]["serviceAccountName"] == "mine"
        assert pod["spec"]["volumes"][0]["persistentVolumeClaim"] == {"claimName": "mine"}


def test_vllm_reads_each_kind_of_flag_alike_in_the_job_and_the_server():
    wanted = {
        "max-model-len": 1000000,
        "seed": -1,
        "gpu-memory-utilization": 0.85,
        "trust-remote-code": True,
        "enable-prefix-caching": False,
        "revision": "0123",
        "tokenizer-revision": None,
        "served-model-name": ["a b", "c.d"],
        "ignore-patterns": ["-a"],
        "additional-config": {"override_neuron_config": {"a": [1000000, "<$(B)>"], "c": False}},
    }
    for pod in pods(render(flags=wanted | {"tensor-parallel-size": None})).values():
        parsed = parse(arguments_of(pod, B="expanded"))
        assert {name: getattr(parsed, name.replace("-", "_")) for name in wanted} == wanted
        assert (parsed.model_tag, parsed.tensor_parallel_size) == ("a/model", 1)


@pytest.mark.parametrize(
    "text",
    [
        "no",
        "1e3",
        "--trust-remote-code",
        "$(HF_TOKEN) $$(HF_TOKEN) $$ $ `a`",
        "{{ .Release.Name }} {% if a %} <no value> %s %d",
        "a: \"b\" # c \\n 'd'\n---\nkind: Secret\n\t- e\n",
        " ünï 🙂 \x85\u2028\x7f ",
    ],
)
def test_text_stays_text(text):
    notes = {"note": text}
    objects = render(
        model=f"/{text}",
        flags={"chat-template": text, "served-model-name": ["a", f"a{text}"]},
        env={"NOTE": text},
        cache={"sharedUrl": text},
        hubToken={"value": text},
        podAnnotations=notes,
        service={"annotations": notes},
        pipeline=PIPELINE,
        **SCHEDULER,
    )
    assert len(objects) == len(render(hubToken={"value": "a"}, pipeline=PIPELINE, **SCHEDULER))
    assert the(objects, "Service")["metadata"]["annotations"] == notes
    for role, pod in pods(objects).items():
        words = [f"/{text}", f"--chat-template={text}", "--served-model-name", "a", f"a{text}"]
        assert arguments_of(pod, HF_TOKEN="secret")[:5] == words
        variables = variables_of(pod, HF_TOKEN="secret")
        assert variables["NOTE"] == variables["VLLM_NEURON_SHARED_CACHE"] == text
        assert pod["metadata"]["annotations"]["note"] == text
        assert secret_behind(objects, role, "HF_TOKEN")[1] == text


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ({"flags": {"tensor-parallel-size": 1}}, 1),
        ({"flags": {"tensor-parallel-size": 8}}, 4),
        ({"flags": {"tensor-parallel-size": 1, "data-parallel-size": 3}}, 2),
        ({"pipeline": {"stages": 3}}, 3),
        ({"pipeline": {"stages": 6, "hosts": 3}}, 2),
        ({"chips": 4, "resources": {"limits": {"memory": "1Gi"}}}, 4),
    ],
)
def test_the_chips_of_a_pod(values, wanted):
    assert {chips(pod) for pod in serving(render(**values, **SCHEDULER)).values()} == {wanted}


@pytest.mark.parametrize("name", INSTANCES)
def test_a_pod_can_have_a_whole_node_under_any_scheduler_and_no_more(name):
    whole = INSTANCES[name].cores // 2
    assert chips(pods(render(instanceTypes=[name], chips=whole))["server"]) == whole
    with pytest.raises(RefusedError, match=f"on {name} a pod can have only"):
        render(instanceTypes=[name], flags={"data-parallel-size": whole + 1}, **SCHEDULER)


@pytest.mark.parametrize(
    ("domains", "allowed"),
    [(["*"], None), ([], ["n/a"]), (["a.example", "b.example"],) * 2],
)
def test_media_domains(domains, allowed):
    server = pods(render(mediaDomains=domains))["server"]
    assert parse(arguments_of(server)).allowed_media_domains == allowed
    assert variables_of(server).get("VLLM_MEDIA_URL_ALLOW_REDIRECTS") == (allowed and "0")


def test_by_default_a_server_fetches_from_no_host():
    server = pods(render())["server"]
    assert parse(arguments_of(server)).allowed_media_domains == ["n/a"]
    for pod in server, pods(objects_of("plain"))["server"]:
        assert variables_of(pod)["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] == "0"
    compose = yaml.safe_load((CHECKOUT / "docker" / "compose.yaml").read_text())
    for service in compose["services"].values():
        words = [re.sub(r"\$\{\w+:-(.*)\}", r"\1", each) for each in service["command"]]
        assert parse(words).allowed_media_domains == ["n/a"]
        assert "VLLM_MEDIA_URL_ALLOW_REDIRECTS=0" in service["environment"]


@pytest.mark.skipif(versions.IS_V0, reason="vLLM 0.9.2 takes no images")
def test_vllm_fetches_nothing_under_the_default_list_but_reads_data_urls():
    module = "media" if versions.RELEASE >= (0, 16) else "utils"
    allowed = parse(arguments_of(pods(render())["server"])).allowed_media_domains
    connector = importlib.import_module(f"vllm.multimodal.{module}").MediaConnector(
        allowed_media_domains=allowed
    )
    file = png(drawn("circle", "red", (8, 6)))
    assert connector.fetch_image(as_part(file)["image_url"]["url"]).size == (8, 6)
    with picture_site(file) as (port, asked), pytest.raises(Exception, match="allowed domains"):
        connector.fetch_image(f"http://127.0.0.1:{port}/picture")
    assert not asked


def test_a_pipeline_on_one_host_is_a_deployment():
    objects = render(pipeline={"stages": 2}, **SCHEDULER)
    parsed = parse(arguments_of(pods(objects)["server"]))
    assert workload(objects)["kind"] == "Deployment"
    assert (parsed.pipeline_parallel_size, parsed.nnodes) == (2, 1)


def test_a_pipeline_across_hosts():
    objects = render(pipeline=PIPELINE, replicas=3, **SCHEDULER)
    group, roles = the(objects, "LeaderWorkerSet"), pods(objects)
    assert (group["spec"]["replicas"], group["spec"]["leaderWorkerTemplate"]["size"]) == (3, 2)
    assert group["metadata"]["name"] != the(objects, "Service")["metadata"]["name"]
    leader = parse(arguments_of(roles["server"], **GROUP | {"LWS_WORKER_INDEX": "0"}))
    follower = parse(arguments_of(roles["follower"], **GROUP))
    assert (leader.pipeline_parallel_size, leader.nnodes, leader.node_rank) == (4, 2, 0)
    assert (leader.master_addr, leader.headless) == (GROUP["LWS_LEADER_ADDRESS"], False)
    assert vars(follower) == vars(leader) | {"node_rank": 1, "headless": True}
    job = parse(arguments_of(roles["compile"]))
    assert (job.pipeline_parallel_size, job.tensor_parallel_size, job.nnodes) == (4, 2, 1)
    assert not [key for key in container(roles["follower"]) if key.endswith("Probe")]
    for pod in serving(objects).values():
        assert sources(pod)["VLLM_HOST_IP"] == {"fieldRef": {"fieldPath": "status.podIP"}}
    policy = the(objects, "NetworkPolicy")["spec"]
    public, inner = policy["ingress"]
    assert public == {"ports": [{"port": 8000, "protocol": "TCP"}]}
    for selector in policy["podSelector"], inner["from"][0]["podSelector"]:
        assert selected(selector, objects) == {"server", "follower"}


def test_a_probe_that_runs_a_step_has_time_for_it():
    server = container(pods(objects_of("everything"))["server"])
    assert server["readinessProbe"]["httpGet"]["path"] == "/health_generate"
    assert server["readinessProbe"]["timeoutSeconds"] > 20
    assert server["livenessProbe"]["httpGet"]["path"] == "/health"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": ""}, "Set model"),
        ({"model": "--help"}, "model"),
        ({"image": {}}, "Set image.repository"),
        ({"release": "a.b"}, "begin with a letter"),
        ({"replica": 2}, "replica"),
        ({"drain": {"pause": 2}}, "pause"),
        ({"instanceTypes": ["trn2.48xlarge"]}, "instanceTypes"),
        ({"instanceTypes": []}, "instanceTypes"),
        ({"flags": {"--seed": 1}}, "--seed"),
        ({"flags": {"api-key": "k"}}, "see the value apiKey"),
        ({"flags": {"pipeline-parallel-size": 2}}, "pipeline.stages"),
        ({"flags": {"served-model-name": ["a", "--headless"]}}, "begins with a dash"),
        ({"env": {"HF_TOKEN": "t"}}, "see the value hubToken"),
        ({"apiKey": {"value": "k", "existingSecret": "s"}}, "but not both"),
        ({"pipeline": {"stages": 3, "hosts": 2}}, "multiple of pipeline.hosts"),
        ({"pipeline": PIPELINE, "flags": {"data-parallel-size": 2}}, "set replicas"),
        ({"chips": 1, "flags": {"tensor-parallel-size": 8}}, "8 cores, which is 4 chips"),
        ({"chips": 2}, "Set schedulerName"),
        ({"chips": 2, "instanceTypes": ["trn1.32xlarge"], **SCHEDULER}, "only 1, 4, 8, 16"),
        ({"chips": 13, **SCHEDULER}, "asks for 13 chips"),
        ({"mediaDomains": ["*", "a.example"]}, "allows every domain"),
        ({"mediaDomains": ["*.example"]}, "mediaDomains"),
        ({"mediaDomains": [], "flags": {"allowed-media-domains": "a"}}, "Remove those"),
        ({"cache": {"persistent": False}}, "No build could reach the servers"),
        ({"cache": {"persistent": False, "existingClaim": "a"}}, "needs cache.persistent"),
        ({"rollout": {"maxSurge": 0, "maxUnavailable": 0}}, "cannot both be 0"),
        ({"alerts": {"enabled": True}}, "serviceMonitor.enabled"),
        ({"autoscaling": {"loadTarget": 70}}, "loadTarget"),
        ({"autoscaling": {"minReplicas": 9}}, "is above"),
        ({"probes": {"livenessPath": "/other"}}, "livenessPath"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(values, message):
    with pytest.raises(RefusedError, match=message):
        render(**values)
