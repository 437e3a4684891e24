"""As much of a Kubernetes API server as Helm's `lookup` needs."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def cluster_with(objects, folder):
    """Yields the options that render an upgrade against an API server on loopback.

    The server knows the kinds of ``objects``, and holds the Secrets and claims among them.
    """
    routes = {
        "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": []},
    }
    for each in objects:
        version, kind = each["apiVersion"], each["kind"]
        group, _, number = version.rpartition("/")
        path = f"/apis/{version}" if group else f"/api/{version}"
        if group and path not in routes:
            versions = [{"groupVersion": version, "version": number}]
            routes["/apis"]["groups"].append({"name": group, "versions": versions})
        listed = routes.setdefault(path, {"groupVersion": version, "resources": []})["resources"]
        listed.append({"name": f"{kind.lower()}s", "kind": kind, "namespaced": True})
        if kind in ("Secret", "PersistentVolumeClaim"):
            routes[f"{path}/namespaces/default/{kind.lower()}s/{each['metadata']['name']}"] = each

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            found = routes.get(self.path.partition("?")[0])
            self.send_response(200 if found else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(found or {}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        config = {
            "clusters": [{"name": "test", "cluster": {"server": address}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "current-context": "test",
        }
        (file := folder / "kubeconfig").write_text(json.dumps(config))
        try:
            yield (
                *("--is-upgrade", "--dry-run=server", "--disable-openapi-validation"),
                *(f"--kubeconfig={file}", f"--kube-apiserver={address}", "--namespace=default"),
            )
        finally:
            server.shutdown()
