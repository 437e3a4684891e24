"""Every shell command of the manual runs here, or in a named test, or has a reason why it cannot.

A new command fails `test_each_command_is_accounted_for` until it is one of the three.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from typer.testing import CliRunner

import vllm_neuron
from tests.support import chart, manual, sdk
from tests.support.engines import variables
from tests.support.manual import CHECKOUT, CONFIGS, PAGES
from tests.support.models import prompt
from tests.support.server import serve
from vllm_neuron.cli import app
from vllm_neuron.cli.compile import resolved
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.patches import refusals
from vllm_neuron.settings import environment
from vllm_neuron.settings.resolve import spec_of

slow = pytest.mark.slow
runs = pytest.mark.skipif(
    sdk.VLLM not in ("0.16.0", "0.35.0"), reason="the manual's commands are for these two releases"
)
COMMANDS = [each for page in PAGES for each in manual.commands(page)]
MODEL = "Qwen/Qwen3-8B"  # The walkthrough's.

# Each pattern matches the start of a command, and the first that matches decides.
ELSEWHERE = {
    "vllm serve .* --distributed-executor-backend ray": (
        "serve/test_ray_pipeline.py::test_two_stages_on_their_own_cores_until_one_dies"
    ),
    "vllm serve Qwen/Qwen3.5-27B": (
        "serve/test_agents.py::test_both_clients_call_a_tool_and_find_their_history_cached"
    ),
    "python examples/ray_serve.py": (
        "serve/test_ray_serve.py::test_two_replicas_hold_their_own_cores"
    ),
    "python examples/image_question.py": "serve/test_images.py::test_smolvlm_equals_hugging_face",
    "make (demo|serve)": (
        "serve/test_first_start.py::test_make_demo_and_make_serve_in_a_read_only_folder"
    ),
    r"pip install \. ": "serve/test_install.py::test_the_wheel_serves",
    r"\./install.sh ": "serve/test_install.py::test_the_quick_start_serves_with_no_variable",
    "examples/three_servers.sh": (
        "serve/test_three_servers.py::test_each_equals_hugging_face_on_cores_of_its_own"
    ),
    "uv pip install .*nemo": "integrations/test_nemo.py::test_forward",
    "vllm-neuron lighteval": (
        "integrations/test_lighteval.py::test_two_replicas_of_two_cores_from_a_yaml_file"
    ),
    "curl localhost:8000/v1/audio": "serve/test_speech.py::test_formats",
    "curl localhost:8000/rerank": "engine/test_pooling.py::test_the_routes_of_a_cross_encoder",
}
CANNOT_RUN = {
    "docker (build|run|push)": "there is no container runtime",
    "kubectl ": "there is no cluster",
    "aws ": "there is no AWS account",
    "pip install .*repos.neuron.amazonaws.com": "AWS's index cannot be reached",
    r"\. \S+/bin/activate": "it is Python's own script, and changes only the shell",
    r"pip install '(\.|ray)\[\w+\]'$": "it would change the tests' own environment",
    "ray start": "Ray would contact outside hosts; tests/support/ray_cluster.py starts it cut off",
    "hf download": "it is Hugging Face's own command, and downloads 700 MB",
    ".*python examples/nemo_triton.py": "it needs NeMo's environment, in which test_nemo.py runs",
    "make (test|lint|benchmark|docs)": "it runs these tests, or is a tool for developers",
}
HERE = {
    "vllm-neuron (plan|cache|doctor)": "test_a_command_that_only_reports",
    r"(\S*vllm serve|vllm-neuron (compile|verify))": "test_the_engine_takes_the_flags",
    "vllm-neuron check": "test_check",
    "helm install": "test_helm_renders_it",
    "export ": "test_an_exported_variable_is_one_of_ours",
    "vllm run-batch": "test_run_batch",
    "vllm bench serve": "test_a_benchmark_of_random_weights",
    "curl localhost:8000/v1/": "test_the_walkthrough_on_a_tiny_model",
    "python examples/nnsight_steering.py": "test_the_nnsight_example",
}


def fate(command):
    fates = ELSEWHERE | CANNOT_RUN | HERE
    return next((fates[each] for each in fates if re.match(each, command.line)), None)


def run_by(test):
    return [each for each in COMMANDS if fate(each) == test]


def the(page, start):
    """The first command of that page that starts so."""
    return next(each for each in COMMANDS if each.page == page and each.line.startswith(start))


def squeezed(text):
    """The manual wraps lines that a terminal would wrap."""
    return " ".join(text.replace("\\\n", " ").split())


def assert_shown(command, printed):
    for part in (command.output or "").split("[...]"):
        assert squeezed(part) in squeezed(printed), printed[-6000:]


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    return manual.lay_out_configs(tmp_path_factory.mktemp("manual"))


@pytest.fixture
def shell(configs, monkeypatch, tmp_path):
    """A user's shell on a machine with the SDK, in which the engine chooses the framework."""
    sdk.require(NXDI)
    monkeypatch.chdir(configs)
    chosen = variables("neuron") | {"VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path)}
    with mock.patch.dict(os.environ, chosen | {"VLLM_NEURON_FRAMEWORK": "", "COLUMNS": "100"}):
        yield


@pytest.fixture
def tiny(shell, models, monkeypatch, tmp_path):
    """The same shell, in a folder where the manual's models are one tiny checkpoint."""
    model = models.get("qwen3", head_dim=16, max_position_embeddings=40960)
    for name in CONFIGS:
        shutil.copytree(model.path, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    os.environ[vllm_neuron._CLAIMED] = "1"  # On an instance, /dev/neuron0 makes vLLM choose us.
    return model


def config_of(words, environment=()):
    """Resolves the words after `vllm serve`. The manual's hosts all become this one."""

    def here(text):
        return re.sub(r"10\.0\.0\.\d+|\$HOST_\d", "127.0.0.1", text)

    ours = {name: here(value) for name, value in dict(environment).items()}
    if "VLLM_NEURON_CPU_MODE" in ours or "VLLM_NEURON_PYTHON" in ours:
        ours["VLLM_NEURON_PYTHON"] = "" if "VLLM_NEURON_CPU_MODE" in ours else sdk.child_python()
    words = list(map(here, words))
    with mock.patch.dict(os.environ, ours), mock.patch.object(sys, "argv", ["vllm", *words]):
        return resolved(words)


def execute(command, *more):
    """Runs it as a process, with the programs of this environment."""
    program = Path(sys.executable).with_name(command.words[0])
    words = [CHECKOUT / each if each.startswith("examples/") else each for each in command.words]
    done = subprocess.run(
        [program, *words[1:], *more],
        env=os.environ | command.environment,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_each_command_is_accounted_for():
    assert len(COMMANDS) > 60
    unknown = [str(each) for each in COMMANDS if not fate(each)]
    assert not unknown, "Add these to HERE, ELSEWHERE or CANNOT_RUN:\n" + "\n".join(unknown)


def test_the_named_tests_exist():
    assert set(HERE.values()) <= set(globals())
    for each in ELSEWHERE.values():
        file, name = each.split("::")
        assert f"\ndef {name}(" in (CHECKOUT / "tests" / file).read_text(), each


def test_no_command_hides_in_another_kind_of_block():
    others = [(page.name, *block) for page in PAGES for block in manual.blocks(page)]
    program = re.compile(r"(?m)^\s*(\$ )?(vllm|vllm-neuron|make|curl|pip|docker|helm|kubectl) ")
    assert [each for each in others if not each[1] and program.search(each[2])] == []


def test_the_files_extras_and_targets_that_commands_name_exist():
    text = "\n".join(" ".join(each.words) for each in COMMANDS)
    files = re.findall(r"(?<![\w/])(?:docker|examples|requirements)/[\w./-]+", text)
    assert [each for each in files if not (CHECKOUT / each).exists()] == []
    for extra in re.findall(r"\.\[([\w-]+)\]", text):
        assert f"\n{extra} = [" in (CHECKOUT / "pyproject.toml").read_text()
    in_prose = re.findall(r"`make ([a-z-]+)", "".join(map(Path.read_text, PAGES)))
    for target in in_prose + re.findall(r"(?m)^make ([a-z-]+)", text):
        assert f"\n{target}:" in (CHECKOUT / "Makefile").read_text()


@pytest.mark.parametrize("command", run_by("test_an_exported_variable_is_one_of_ours"), ids=str)
def test_an_exported_variable_is_one_of_ours(command):
    assert command.words[1].partition("=")[0] in [each.name for each in environment.VARIABLES]


@runs
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(each, marks=[slow] * ("235B" in each.line), id=str(each))
        for each in run_by("test_a_command_that_only_reports")
    ],
)
def test_a_command_that_only_reports(command, shell):
    result = CliRunner().invoke(app, command.words[1:], catch_exceptions=False)
    finds_no_device = command.words[1] == "doctor" and not sdk.IS_REAL
    assert result.exit_code == int(finds_no_device), result.output
    assert_shown(command, result.stdout)


def _is_quick(command):
    """vLLM takes some ten seconds to inspect each architecture that it has not met before."""
    classes = CONFIGS.get(command.words[2], {}).get("architectures")
    return classes in (["LlamaForCausalLM"], ["Qwen3ForCausalLM"]) and "pooling" not in command.line


@runs
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(each, marks=[] if _is_quick(each) else [slow], id=str(each))
        for each in run_by("test_the_engine_takes_the_flags")
    ],
)
def test_the_engine_takes_the_flags(command, shell):
    """Through vLLM's parser and our configuration. A model not in CONFIGS comes from the Hub."""
    if "cannot start" in (command.output or ""):
        with pytest.raises(UnsupportedError) as error:
            config_of(command.words[2:], command.environment)
        assert squeezed(refusals.message(error.value.causes)) == squeezed(command.output)
    else:
        words = [each for each in command.words[2:] if each != "--newest"]  # That flag is ours.
        assert spec_of(config_of(words, command.environment)).framework


@runs
@pytest.mark.parametrize("command", run_by("test_helm_renders_it"), ids=str)
def test_helm_renders_it(command, shell):
    """`helm template` takes the arguments of `helm install`, and contacts no cluster."""
    _, _, release, path, *options = command.words
    assert CHECKOUT / path == chart.CHART
    assert set(chart.pods(chart.render(*options, release=release))) == {"compile", "server"}


def planned(*words):
    return json.loads(CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False).stdout)


@runs
def test_the_walkthrough_compiles_and_deploys_what_it_planned(shell):
    plan = planned(*the("walkthrough.md", "vllm-neuron plan").words[1:])
    compiling, serving = (the("walkthrough.md", each) for each in ("vllm-neuron com", "vllm serve"))
    assert (compiling.line, serving.line) == (plan["compile_command"], plan["command"])

    assert f"paged, {plan['chosen']['num_blocks']} blocks" in serving.output

    file = CHECKOUT / "docker/helm/examples/walkthrough.yaml"
    shown = dict(manual.blocks(CHECKOUT / "docs/walkthrough.md"))["yaml"]
    values = yaml.safe_load(file.read_text())
    assert yaml.safe_load(shown) == values
    assert values["replicas"] == plan["instances_needed"]
    assert values["instanceTypes"] == [plan["instance"]]
    pods = chart.pods(chart.render(**values))
    job, server = (chart.arguments_of(pods[each]) for each in ("compile", "server"))
    wanted = spec_of(config_of(serving.words[2:]))
    if sdk.VLLM != "0.35.0":  # The chart's defaults are for the image's release.
        server = [each for each in server if not each.startswith("--shutdown-timeout")]
    for words in job, server:
        assert spec_of(config_of(words[words.index(MODEL) :])) == wanted


@slow
@runs
def test_the_charts_pipeline_has_the_sizes_that_plan_gives(shell):
    values = yaml.safe_load((CHECKOUT / "docker/helm/examples/pipeline.yaml").read_text())
    sizes = (f"--{name}={values['flags'][name]}" for name in ("max-model-len", "max-num-seqs"))
    where = "--instance", values["instanceTypes"][0]
    plan = planned("plan", values["model"], *where, *sizes)["pipeline"]
    chosen = plan["chosen"]
    assert values["pipeline"] == {
        "stages": chosen["pipeline_parallel_size"],
        "hosts": chosen["hosts"],
    }
    assert values["flags"] == {name: chosen[name.replace("-", "_")] for name in values["flags"]}
    assert the("commands.md", "vllm serve").line.replace("'", "") in plan["commands"][1]


@runs
def test_what_the_page_for_gpu_users_says_of_flags(shell):
    page = (CHECKOUT / "docs/migration.md").read_text()
    ignored = re.findall(r"`(--[\w-]+)`", page.split("### Ignored")[1].split("###")[0])
    values = {
        "--load-format": ["fastsafetensors"],
        "--config-format": ["mistral"],
        "--compilation-config": ['{"cudagraph_capture_sizes": [1, 2]}'],
        "--swap-space": ["8"],
        "--attention-backend": ["FLASH_ATTN"],
    }
    words = [
        word for flag in ignored if "spec" not in flag for word in (flag, *values.get(flag, []))
    ]
    plain = [MODEL, "--tensor-parallel-size", "2"]
    assert ignored and spec_of(config_of(plain + words)) == spec_of(config_of(plain))
    stretched = the("checkpoints.md", f"vllm serve {MODEL} --tensor-parallel-size 8")
    assert spec_of(config_of(stretched.words[2:])).framework == STATIC


@slow
@runs
def test_the_walkthrough_on_a_tiny_model(tiny, tmp_path):
    plan = json.loads(execute(the("walkthrough.md", "vllm-neuron plan"), "--json"))
    assert plan["chosen"]["framework"] == NXDI
    # Random weights give the build that the real ones then use.
    assert "Compiled: " in execute(the("walkthrough.md", "vllm-neuron com"), "--load-format=dummy")
    assert "Already built: " in execute(the("walkthrough.md", "vllm-neuron compile"))
    assert MODEL in execute(the("walkthrough.md", "vllm-neuron cache list"))

    serving = the("walkthrough.md", "vllm serve")
    names = "--served-model-name", "m", *CONFIGS
    with serve(
        MODEL, "neuron", tmp_path, *serving.words[3:], *names, env=dict(os.environ)
    ) as server:
        log = re.sub(r"(?m)^.*\.py:\d+\] |^\S*\(\w+ pid=\d+\)\S*", "", server.log)
        # Unlike the real model, the tiny one gets spare blocks.
        blocks = f"paged, {plan['chosen']['num_blocks']} blocks"
        log = log.replace(blocks, re.search(r"paged, \d+ blocks", serving.output)[0])
        assert_shown(serving, re.sub(r", and for prefixes[^)]*", "", log))
        assert len(server.complete(prompt(9), 4)) == 4
        for command in run_by("test_the_walkthrough_on_a_tiny_model"):
            words = [each.replace("localhost:8000", server.url) for each in command.words]
            reply = subprocess.check_output([*words, "--silent", "--fail", "--noproxy", "*"])
            assert json.loads(reply)["usage"]


@slow
@runs
@pytest.mark.parametrize(
    "command",
    [
        each
        for each in COMMANDS
        if each.line.startswith("vllm-neuron compile") and each.page != "walkthrough.md"
    ],
    ids=str,
)
def test_compile(command, tiny):
    assert "Compiled: " in execute(command)


@slow
@runs
@pytest.mark.parametrize("command", run_by("test_check"), ids=str)
def test_check(command, tiny):
    if not sdk.IS_REAL:
        os.environ["VLLM_NEURON_PYTHON"] = str(sdk.environment("xla", "-r requirements/xla.txt"))
    execute(command)


@slow
@runs
@pytest.mark.parametrize("command", run_by("test_run_batch"), ids=str)
def test_run_batch(command, tiny):
    body = {"model": "MODEL", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    request = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    Path("requests.jsonl").write_text(json.dumps(request))
    del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]
    execute(command)
    assert json.loads(Path("results.jsonl").read_text())["response"]["status_code"] == 200


@slow
@runs
def test_a_benchmark_of_random_weights(tiny, tmp_path):
    Path(MODEL, "model.safetensors").unlink()
    (serving,) = (
        each for each in COMMANDS if each.page == "checkpoints.md" and "dummy" in each.words
    )
    with serve(MODEL, "neuron", tmp_path, *serving.words[3:], env=dict(os.environ)) as server:
        for command in run_by("test_a_benchmark_of_random_weights"):
            fewer = "--num-prompts", "2", "--random-output-len", "8"
            report = execute(command, "--base-url", server.url, *fewer)
            assert re.search(r"Successful requests: +2\b", report), report


@slow
@runs
@pytest.mark.parametrize("command", run_by("test_the_nnsight_example"), ids=str)
def test_the_nnsight_example(command, tiny):
    os.environ.pop("VLLM_NEURON_PYTHON", None)
    assert "Steered:" in execute(command)
