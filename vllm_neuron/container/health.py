"""The images' health check.

Docker runs it without the container's arguments, so the entry point leaves the server's address in
a file.
"""

from __future__ import annotations

import argparse
import http.client
import json
import socket
import ssl
import sys
import tempfile
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

_TIMEOUT_SECONDS = 8  # The Dockerfile allows the check 10 s.
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Address:
    """Where a server listens. The names and the defaults are those of vLLM's flags."""

    host: str = ""
    port: str = "8000"
    uds: str = ""
    ssl_certfile: str = ""
    headless: bool = False


def address_of(words: list[str]) -> Address:
    """Reads the address from the arguments of `vllm serve`, and from their --config file.

    vLLM's own parser would add many seconds to every start. Mistakes are left for it to report.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in "--host", "--port", "--uds", "--config":
        parser.add_argument(flag, default=argparse.SUPPRESS)
    parser.add_argument("--ssl-certfile", "--ssl_certfile", default=argparse.SUPPRESS)
    parser.add_argument("--headless", action="store_true", default=argparse.SUPPRESS)
    try:
        given = vars(parser.parse_known_args(words)[0])
    except argparse.ArgumentError:
        return Address()
    if "config" in given:
        given = read_config(given["config"]) | given
    names = [each.name for each in fields(Address) if given.get(each.name)]
    texts: dict[str, Any] = {name: str(given[name]) for name in names}
    return replace(Address(**texts), headless=bool(given.get("headless")))


def record(address: Address) -> None:
    """Saves the address for the health check. A failure must not keep the server from starting."""
    try:
        _record_file().write_text(json.dumps(asdict(address)))
    except OSError as error:
        print(f"Warning: the health check will assume port 8000: {error}", file=sys.stderr)


def recorded() -> Address:
    """Returns the saved address, or vLLM's default if another entry point started the server."""
    with suppress(OSError):
        return Address(**json.loads(_record_file().read_text()))
    return Address()


def fault(address: Address) -> str | None:
    """Returns why the server is not healthy, or None if it is."""
    if address.headless:  # It serves no HTTP, and the container ends when it does.
        return None
    try:
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = _connect(address)
            connection.request("GET", "/health")
            status = connection.getresponse().status
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"The server does not answer on {address.uds or f'port {address.port}'}: {error}"
    return None if status == http.client.OK else f"/health has the status {status}."


def _connect(address: Address) -> socket.socket:
    if address.uds:
        connected = socket.socket(socket.AF_UNIX)
        connected.settimeout(_TIMEOUT_SECONDS)
        connected.connect(address.uds)
    else:
        host = _LOOPBACK.get(address.host, address.host)
        connected = socket.create_connection((host, int(address.port)), _TIMEOUT_SECONDS)
    if not address.ssl_certfile:
        return connected
    # The certificate is for the server's public name, and the check sends nothing secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(connected)


def read_config(path: str) -> dict[str, Any]:
    """Returns the flags in a --config file, or none if it cannot be read."""
    import yaml  # type: ignore[import-untyped, unused-ignore]

    with suppress(OSError, ValueError, yaml.YAMLError):
        if isinstance(flags := yaml.safe_load(Path(path).read_text()), dict):
            return {str(name).replace("-", "_"): value for name, value in flags.items()}
    return {}


def _record_file() -> Path:
    return Path(tempfile.gettempdir(), "vllm-neuron-address.json")


if __name__ == "__main__":
    sys.exit(fault(recorded()))
