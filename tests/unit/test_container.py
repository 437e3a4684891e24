"""The images' entry point and health check, without a model. vLLM's own parser judges the flags."""

import functools
import http.server
import json
import os
import re
import socketserver
import ssl
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand

from vllm_neuron.compat import versions
from vllm_neuron.container import health, sagemaker
from vllm_neuron.container.health import Address
from vllm_neuron.errors import UnsupportedError

CHECKOUT = Path(__file__).parents[2]
ARTIFACTS = "NEURON_COMPILED_ARTIFACTS"


@functools.cache
def parser():
    made = versions.argument_parser()()
    ServeSubcommand().subparser_init(made.add_subparsers(dest="subparser"))
    return made


@pytest.fixture
def folder(tmp_path):
    """Stands for /opt/ml/model."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    return tmp_path / "model"


@pytest.fixture
def translate(folder):
    return lambda *words, **variables: sagemaker.translate(
        list(words), {"SAGEMAKER_MODEL_PATH": str(folder), **variables}
    )


@pytest.fixture
def flags(translate):
    return lambda *words, **given: parser().parse_args(["serve", *translate(*words, **given)[0]])


def test_sagemakers_defaults(flags, folder):
    assert (flags().model_tag, flags().port) == (str(folder), 8080)
    assert flags().host in (None, "0.0.0.0")
    assert sagemaker.MODEL_FOLDER == "/opt/ml/model"


def test_the_port(flags):
    assert flags(SM_VLLM_PORT="9000").port == 9000
    assert flags(SM_VLLM_PORT="9000", SAGEMAKER_BIND_TO_PORT="9001").port == 9001
    assert flags(SM_VLLM_PORT="", SAGEMAKER_BIND_TO_PORT="").port == 8080


def test_where_the_model_comes_from(flags, folder):
    assert flags(SM_VLLM_MODEL="a/named", HF_MODEL_ID="a/hub").model_tag == "a/named"
    assert flags(SM_VLLM_MODEL="", HF_MODEL_ID="a/hub").model_tag == str(folder)
    (folder / "config.json").rename(folder / "notes.json")
    assert flags(HF_MODEL_ID="a/hub").model_tag == "a/hub"
    with pytest.raises(UnsupportedError, match=r"no model to serve.*HF_MODEL_ID"):
        flags()
    absent = str(folder / "absent")
    assert flags(HF_MODEL_ID="a/hub", SAGEMAKER_MODEL_PATH=absent).model_tag == "a/hub"


def test_a_file_of_flags_gives_way_to_variables(flags, folder):
    (folder / "config.json").unlink()
    (folder / "flags.yaml").write_text("model: a/filed\nmax-num-seqs: 3\nseed: 1\nport: 8000\n")
    parsed = flags(SM_VLLM_CONFIG=str(folder / "flags.yaml"), SM_VLLM_SEED="2")
    assert (parsed.model, parsed.max_num_seqs, parsed.seed, parsed.port) == ("a/filed", 3, 2, 8080)


def test_arguments_after_serve_win(flags):
    parsed = flags("a/typed", "--seed", "2", SM_VLLM_MODEL="a/named", SM_VLLM_SEED="1")
    assert (parsed.model_tag, parsed.seed) == ("a/typed", 2)


@pytest.mark.parametrize(
    "text",
    [
        "true",
        "two words",
        " $(echo a) `echo b` $HOME; * | 'c' \"d\" \\ ",
        "{% for m in messages %}\n{{ m.content }}\n{% endfor %}",
        "--trust-remote-code",
        "-O3",
        "-1.5",
        "a=b.c_d",
        '["a", "b"]',
        "ünï 🙂",
    ],
)
def test_values_stay_text(flags, text):
    parsed = flags(SM_VLLM_CHAT_TEMPLATE=text)
    assert parsed.chat_template == text
    assert vars(parsed) | {"chat_template": None} == vars(flags())


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("MAX_MODEL_LEN", "4096", 4096),
        ("MAX_NUM_SEQS", "", None),
        ("SEED", "-1", -1),
        ("TRUST_REMOTE_CODE", "True", True),
        ("TRUST_REMOTE_CODE", "false", False),
        ("ENABLE_PREFIX_CACHING", "1", True),
        ("ENABLE_PREFIX_CACHING", "FALSE", False),
        ("ENABLE_PREFIX_CACHING", "", None),
        ("DISABLE_LOG_STATS", "true", True),
        ("DISABLE_LOG_STATS", "0", False),
        ("HF_TOKEN", "true", True),
        ("HF_TOKEN", "hf_a", "hf_a"),
        ("ADDITIONAL_CONFIG", '{"a_b": {"c": [1.5, "d e"]}}', {"a_b": {"c": [1.5, "d e"]}}),
        ("ALLOWED_ORIGINS", '["a", "b"]', ["a", "b"]),
        ("SERVED_MODEL_NAME", "one name", ["one name"]),
        ("SERVED_MODEL_NAME", "false", ["false"]),
        ("SERVED_MODEL_NAME", "-a", ["-a"]),
        ("SERVED_MODEL_NAME", '["a b", "c.d", 7]', ["a b", "c.d", "7"]),
        ("SERVED_MODEL_NAME", "[]", None),
        ("MIDDLEWARE", '["a.b", "c.d"]', ["a.b", "c.d"]),
    ],
)
def test_each_kind_of_flag(flags, name, text, wanted):
    assert getattr(flags(**{f"SM_VLLM_{name}": text}), name.lower()) == wanted


def test_a_negated_switch(flags):
    assert flags(SM_VLLM_NO_ENABLE_PREFIX_CACHING="true").enable_prefix_caching is False
    assert flags(SM_VLLM_NO_ENABLE_PREFIX_CACHING="false").enable_prefix_caching is True


def test_the_newer_spelling_of_a_negated_switch(flags):
    if versions.RELEASE < (0, 35):
        pytest.skip("this release has no --disable-prefix-caching")
    assert flags(SM_VLLM_DISABLE_PREFIX_CACHING="true").enable_prefix_caching is False
    assert flags(SM_VLLM_DISABLE_PREFIX_CACHING="false").enable_prefix_caching is True


def test_the_flag_of_earlier_neuron_backends(flags):
    parsed = flags(SM_VLLM_OVERRIDE_NEURON_CONFIG='{"skip_warmup": true}')
    assert parsed.override_neuron_config == {"skip_warmup": True}


def test_several_adapters(flags):
    text = json.dumps([{"name": "a", "path": "/x/a.1"}, "b=/x/b"])
    adapters = flags(SM_VLLM_LORA_MODULES=text).lora_modules
    assert [(each.name, each.path) for each in adapters] == [("a", "/x/a.1"), ("b", "/x/b")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("MAX_MODEL_LENGTH", "1", "Did you mean SM_VLLM_MAX_MODEL_LEN"),
        ("", "1", "has no flag"),
        ("HELP", "true", "has no flag"),
        ("TRUST_REMOTE_CODE", "maybe", "true or false"),
        ("SERVED_MODEL_NAME", '["a", "--trust-remote-code"]', "begins with a dash"),
        ("SERVED_MODEL_NAME", "[a, b]", "not a JSON array"),
        ("MODEL", "--trust-remote-code", "take for a flag"),
    ],
)
def test_refusals(translate, name, text, message):
    with pytest.raises(UnsupportedError, match=message):
        translate(**{f"SM_VLLM_{name}": text})


def test_sagemaker_sends_no_key_so_none_may_be_set(translate, folder):
    (folder / "flags.yaml").write_text("api-key: hush")
    for words, variables in (
        ([], {"VLLM_API_KEY": "hush"}),
        ([], {"SM_VLLM_API_KEY": "hush"}),
        ([], {"SM_VLLM_CONFIG": str(folder / "flags.yaml")}),
        (["--api_key", "hush"], {}),
    ):
        with pytest.raises(UnsupportedError, match="IAM decides") as refusal:
            translate(*words, **variables)
        assert "hush" not in str(refusal.value)
    assert translate(VLLM_API_KEY="")


def test_the_build_that_comes_with_the_model(translate, folder, capsys):
    build = folder / "neuron-build"
    build.mkdir()
    assert ARTIFACTS not in translate()[1]
    assert "holds no build" in capsys.readouterr().err
    assert ARTIFACTS not in translate(VLLM_NEURON_SHARED_CACHE="s3://a/b")[1]
    (build / "vllm-neuron.json").touch()
    assert translate()[1][ARTIFACTS] == str(build)
    assert translate(SM_VLLM_MODEL="a/hub", **{ARTIFACTS: ""})[1][ARTIFACTS] == str(build)
    assert translate(**{ARTIFACTS: "/mine"})[1][ARTIFACTS] == "/mine"
    assert ARTIFACTS not in translate(VLLM_NEURON_CPU_MODE="1")[1]
    inner = folder / "inner" / "neuron-build"
    inner.mkdir(parents=True)
    (inner / "vllm-neuron.json").touch()
    assert translate(SM_VLLM_MODEL=str(inner.parent))[1][ARTIFACTS] == str(inner)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("a/model --max-model-len 8", Address()),
        ("a/model --port 9000 --host=::", Address("::", "9000")),
        ("--port=1 --port 9000 --served-model-name a b", Address(port="9000")),
        ("--config FILE", Address("127.0.0.2", "9001", ssl_certfile="a.pem")),
        ("--port 9000 --config FILE", Address("127.0.0.2", "9000", ssl_certfile="a.pem")),
        ("a/model --uds /a.sock", Address(uds="/a.sock")),
        ("a/model --headless", Address(headless=True)),
        ("--config absent.yaml", Address()),
        ("a/model --port", Address()),
    ],
)
def test_the_address_follows_the_flags(words, wanted, tmp_path):
    file = tmp_path / "flags.yaml"
    file.write_text("port: 9001\nhost: 127.0.0.2\nssl-certfile: a.pem\nheadless: false\n")
    assert health.address_of([{"FILE": str(file)}.get(w, w) for w in words.split()]) == wanted


def test_the_address_reaches_the_health_check(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert health.recorded() == Address(port="8000")
    health.record(Address(port="9000"))
    assert health.recorded() == Address(port="9000")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    health.record(Address(port="9000"))
    assert "will assume port 8000" in capsys.readouterr().err


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(self.server.status if self.path == "/health" else 404)
        self.end_headers()


@contextmanager
def answering(server):
    server.status = 200
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield server
        server.shutdown()


def test_the_check_reads_the_status():
    with answering(socketserver.TCPServer(("127.0.0.1", 0), Handler)) as server:
        address = Address("0.0.0.0", str(server.server_address[1]))
        assert health.fault(address) is None
        server.status = 503
        assert "503" in health.fault(address)


def test_the_check_over_a_socket_file():
    with tempfile.TemporaryDirectory() as short:  # A socket's path has at most 107 bytes.
        address = Address(uds=f"{short}/s")
        assert "does not answer" in health.fault(address)
        assert health.fault(Address(uds=address.uds, headless=True)) is None
        with answering(socketserver.UnixStreamServer(address.uds, Handler)):
            assert health.fault(address) is None


def test_the_check_over_tls(tmp_path):
    pem, key = tmp_path / "a.pem", tmp_path / "a.key"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=example.invalid".split()
    subprocess.run([*request, "-out", pem, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    server = socketserver.TCPServer(("127.0.0.1", 0), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with answering(server):
        port = str(server.server_address[1])
        assert health.fault(Address(port=port, ssl_certfile=str(pem))) is None


def test_the_entry_point_is_quick_to_refuse(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "vllm_neuron.container", "serve"]
    variables = {"SAGEMAKER_MODEL_PATH": str(tmp_path), "PATH": os.defpath}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Error: There is no model to serve" in done.stderr
    assert not re.search(r"\| +(vllm|torch)$", done.stderr, re.MULTILINE)


def test_the_build_context_has_every_script_that_the_image_runs():
    docker = CHECKOUT / "docker"
    text = (docker / "Dockerfile").read_text() + (docker / "install.sh").read_text()
    text += (CHECKOUT / "install.sh").read_text()
    scripts = set(re.findall(r"(?:docker/)?[\w-]+\.sh", text))
    assert len(scripts) == 3
    assert {f"!{each}" for each in scripts} <= set((CHECKOUT / ".dockerignore").read_text().split())
