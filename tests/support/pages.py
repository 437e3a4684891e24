"""The tables in docs/ that are made from the code. `make docs` writes them.

To write only some pages, give their paths to `python -m tests.support.pages`.
"""

import json
import re
import sys
import textwrap
from pathlib import Path

from tests.support import published, sdk
from tests.support.architectures import ARCHITECTURES, NEWER_ARCHITECTURES
from vllm_neuron.builds.known_errors import KNOWN_ERRORS, LOAD_ERRORS
from vllm_neuron.engine import metrics
from vllm_neuron.frameworks.nxdi.overrides import FIXED
from vllm_neuron.frameworks.static.checks.lowering.rules import RULES
from vllm_neuron.settings import aws_plugin, chip, environment, flags, ignored_flags, overrides

DOCS = Path(__file__).parents[2] / "docs"
# These flags are refused only in these cases.
CONDITIONS = {
    "attention_config": "with `use_non_causal`",
    "aux_output_config": "with `enable_return_routed_experts`",
    "calculate_kv_scales": "with an 8-bit cache",
    "code_revision": "with `--trust-remote-code`, a Hub id and another `--revision`",
    "kv_cache_dtype_skip_layers": "with an 8-bit cache",
}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def paragraph(items):
    return textwrap.fill(", ".join(items) + ".", 100, break_on_hyphens=False)


def listed(names):
    return paragraph(f"`{name}`" for name in names)


def bullets(pairs):
    return "\n".join(f"- {subject}: {text}" for subject, text in pairs)


def by_remedy(remedies, spell=str):
    groups = {}
    for name, remedy in remedies.items():
        groups.setdefault(remedy, []).append(spell(name))
    return [(code(names), remedy) for remedy, names in groups.items()]


def flag(name):
    return "--" + name.replace("_", "-")


def errors(known):
    def action(error):
        steps = ", ".join(error.steps) or "the next step"
        return "none" if error.is_machine_fault else steps

    return table(
        ("Error", "Meaning", "Fallbacks", "What you can do"),
        [
            (code(name.split(", ")), each.meaning, action(each), each.remedy)
            for name, each in known.items()
        ],
    )


def blocks():
    always = {name: remedy for name, remedy in flags.REFUSED.items() if name not in CONDITIONS}
    refused = by_remedy(always, flag)
    refused += [
        (f"`{flag(name)}` {when}", flags.REFUSED[name]) for name, when in CONDITIONS.items()
    ]
    limited = [
        (f"`{flag(name)}`" + (f", except for {code(allowed)}" if allowed else ""), remedy)
        for name, (allowed, remedy) in flags.LIMITED.items()
    ]
    series = [
        (f"`{name}`", "", text) for name, text in (metrics.HISTOGRAMS | metrics.GAUGES).items()
    ]
    series += [
        (f"`{name}_total`", code(labels), text) for name, (labels, text) in metrics.COUNTERS.items()
    ]
    columns = "Checkpoint", "Framework", "Smallest instance", "Cores", "Weights, GiB"
    return {
        # Most of these need transformers 5. Under 4, the page keeps the table that it has.
        "checkpoints": table(columns, published.rows()) if sdk.IN_CHILD else None,
        "newer-architectures": listed(NEWER_ARCHITECTURES),
        "variables": table(
            ("Variable", "Takes", "Meaning"),
            [(f"`{each.name}`", each.takes, each.meaning) for each in environment.VARIABLES],
        ),
        "refused-variables": bullets(by_remedy(flags.REFUSED_VARIABLES)),
        "refused-flags": bullets(refused + limited),
        "refused-with-images": bullets(
            by_remedy(flags.REFUSED_WITH_MEDIA | flags.REFUSED_WITH_VIDEO, flag)
        ),
        "flags-without-effect": bullets(by_remedy(ignored_flags.REASONS, flag)),
        "keys-as-flags": paragraph(
            f"`{key}` (`{flag(name)}`)" for key, name in overrides.AS_FLAGS.items()
        ),
        "fixed-keys": paragraph(
            f"`{key}` (`{json.dumps(value)}`)"
            for key, (value, _) in FIXED.items()
            if key != aws_plugin.CHUNKING  # It is translated before NxDI's keys are checked.
        ),
        "compiler-errors": errors(KNOWN_ERRORS),
        "load-errors": errors(LOAD_ERRORS),
        "graph-rules": "\n".join(f"- **{each.name}.** {each.reason}" for each in RULES),
        "later-chips": listed(chip.LATER_CHIPS_ONLY),
        "metrics": table(("Series", "Labels", "Meaning"), series),
        "architectures": listed(ARCHITECTURES),
    }


def current(page):
    made = blocks()
    return re.sub(
        r"(?s)(<!-- made: (\S+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{made[found[2]]}\n{found[3]}" if made[found[2]] else found[0],
        page.read_text(),
    )


if __name__ == "__main__":
    for each in [*map(Path, sys.argv[1:])] or DOCS.glob("*.md"):
        each.write_text(current(each))
