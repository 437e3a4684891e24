import ast
import hashlib
from pathlib import Path

import vllm_neuron
from vllm_neuron.builds.key import GRAPH_FORMAT

PINNED = 4, "17ce4cd56049"


def test_a_change_to_graph_code_is_a_decision():
    """If a graph or its call has changed, raise GRAPH_FORMAT. Either way, pin the new digest."""
    digest, package = hashlib.sha256(), Path(vllm_neuron.__file__).parent
    for folder in "frameworks", "model", "sampling":
        for file in sorted((package / folder).rglob("*.py")):
            tree = ast.parse(file.read_text())
            for node in ast.walk(tree):  # Comments and docstrings may change freely.
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    node.body = node.body[ast.get_docstring(node) is not None :]
            digest.update("".join(ast.unparse(tree).split()).encode())
    assert (GRAPH_FORMAT, digest.hexdigest()[:12]) == PINNED
