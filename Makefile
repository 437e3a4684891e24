# Each target installs what it needs under .venv/, with one environment for each vLLM release.
VLLM ?= 0.16.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
ARGS ?=
EXAMPLES ?= 500
# The newest patch of each minor release that has no file in requirements/.
RELEASES ?= 0.14.1 0.15.1 0.17.1 0.18.1 0.19.1 0.20.2 0.21.0 0.22.1 0.23.0 0.25.1 0.26.0 0.27.1 \
  0.28.0 0.29.0 0.30.0 0.31.0 0.32.0 0.33.0 0.34.0 0.36.0
# The fewest tests that show that a release serves rightly. They start one engine.
BASICS := $(addprefix tests/engine/test_,greedy.py options.py scheduler_fields.py) \
  -k '(cpu-paged or field) and not truncated'

ENV := .venv/vllm-$(VLLM)
UV := .venv/uv/bin/uv
# The pinned Helm if micromamba can install it, or else the user's own, or else none.
PINNED_HELM := .venv/helm/bin/helm
HELM ?= $(if $(shell command -v micromamba),$(PINNED_HELM),$(shell command -v helm))
# Debian's Prometheus if apt knows it, or else the user's own. conda-forge's has no promtool.
DEBIAN_PROMETHEUS := .venv/prometheus/usr/bin/prometheus
PROMETHEUS_PACKAGES = $(filter prometheus promtool,$(shell apt-cache pkgnames prom 2>/dev/null))
PROMETHEUS ?= $(if $(PROMETHEUS_PACKAGES),$(DEBIAN_PROMETHEUS),$(shell command -v prometheus))
CHART := docker/helm/vllm-neuron
DEVICES := $(wildcard /dev/neuron*)
export UV_NATIVE_TLS ?= true
# Or every start would compile vLLM, torch and transformers to bytecode again.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(DEVICES),)
  SERVING := $(ENV)
  MODE := $(if $(VLLM_NEURON_FRAMEWORK)$(VLLM_NEURON_PYTHON),,VLLM_NEURON_CPU_MODE=1)
  PACKAGE := -e .
else
  # As in the quick start, install.sh chooses the release of vLLM, unless the user has set VLLM.
  SERVING := .venv/neuron-$(if $(filter file,$(origin VLLM)),default,$(VLLM))
  PACKAGE := -e '.[nxdi]' -c requirements/sdk-2.28.txt --index-strategy unsafe-best-match \
    --extra-index-url https://pip.repos.neuron.amazonaws.com
endif

.PHONY: demo serve test test-core test-slow test-releases lint lint-chart helm prometheus docs \
  version benchmark install
.SECONDARY:

demo: $(SERVING)/.installed
	$(MODE) $(SERVING)/bin/python examples/demo.py $(MODEL)

serve: $(SERVING)/.installed
	$(MODE) $(SERVING)/bin/vllm serve $(MODEL) $(ARGS)

test: $(ENV)/.with-test
	$(ENV)/bin/python -m pytest $(ARGS)

test-core: $(ENV)/.with-test
	TEST_CORE_EXAMPLES=$(EXAMPLES) $(ENV)/bin/python -m pytest tests/core $(ARGS)

test-slow: $(ENV)/.with-test
	$(ENV)/bin/python -m pytest -m slow $(ARGS)

# The pinned releases that CI leaves out come first, unless RELEASES chooses others.
test-releases: $(UV)
	status=0; $(if $(filter file,$(origin RELEASES)),.ci/run releases || status=1;) \
	tests/releases.sh $(UV) $(PYTHON) "$(RELEASES)" $(or $(ARGS),$(BASICS)) && exit $$status

lint: $(ENV)/.with-lint lint-chart
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/mypy
	$(ENV)/bin/lint-imports
	$(ENV)/bin/hadolint docker/Dockerfile
	$(ENV)/bin/check-jsonschema --builtin-schema vendor.compose-spec docker/compose.yaml
	$(ENV)/bin/kubernetes-validate --strict docker/kubernetes/*.yaml

# kubernetes-validate only warns of the custom kinds. tests/unit/test_kubernetes.py checks their pods.
lint-chart: $(ENV)/.with-lint $(filter $(PINNED_HELM),$(HELM))
ifeq ($(HELM),)
	@echo "The Helm chart is NOT checked, because neither helm nor micromamba is installed."
else
	set -e; for values in docker/helm/examples/*.yaml; do \
	  $(HELM) lint --quiet --strict $(CHART) --values $$values; \
	  rendered=$$($(HELM) template example $(CHART) --values $$values); \
	  printf '%s\n' "$$rendered" | $(ENV)/bin/kubernetes-validate --strict --quiet -; \
	done
endif

# These print the program's path, or nothing if there is none.
helm: $(filter $(PINNED_HELM),$(HELM))
	@echo $(HELM)

prometheus:
	@$(if $(filter $(DEBIAN_PROMETHEUS),$(PROMETHEUS)),$(MAKE) --silent $(DEBIAN_PROMETHEUS) >&2)
	@echo $(PROMETHEUS)

# Copies the package's version into the files that cannot read it.
version:
	version=$$($(PYTHON) -c 'import vllm_neuron; print(vllm_neuron.__version__)') && \
	sed -Ei "s/(vllm-neuron:|^version: |^appVersion: |image\.version=)[0-9]+\.[0-9]+\.[0-9]+/\1$$version/" \
	  $(CHART)/Chart.yaml docker/Dockerfile docker/compose.yaml docker/kubernetes/*.yaml docs/*.md

docs: $(ENV)/.with-test
	$(ENV)/bin/python -m tests.support.pages

benchmark: $(ENV)/.with-test
	$(ENV)/bin/python -m benchmarks.$(NAME) $(ARGS)

install: $(ENV)/.with-test

$(UV): requirements/uv.txt
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet -r $<
	touch $@

$(PINNED_HELM): requirements/helm.txt
	rm -rf .venv/helm
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/helm \
	  --override-channels --channel conda-forge --file $< >&2
	touch $@

# It is only unpacked, because installing it would need root and start a service.
$(DEBIAN_PROMETHEUS):
	mkdir -p .venv/prometheus
	cd .venv/prometheus && apt-get download --quiet $(PROMETHEUS_PACKAGES) && \
	  for package in *.deb; do dpkg --extract $$package . && rm $$package; done

.venv/neuron-%/.installed: install.sh pyproject.toml $(wildcard requirements/*.txt)
	PYTHON=$(PYTHON) ./install.sh $(@D) --editable .
	touch $@

$(ENV)/.installed: pyproject.toml requirements/vllm-$(VLLM).txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(ENV)
	$(UV) pip install --quiet --python $(ENV) -r requirements/vllm-$(VLLM).txt $(PACKAGE)
	touch $@

$(ENV)/.with-test: requirements/uv.txt

$(ENV)/.with-%: requirements/%.txt $(ENV)/.installed
	$(UV) pip install --quiet --python $(ENV) -r $< -r requirements/vllm-$(VLLM).txt
	touch $@
