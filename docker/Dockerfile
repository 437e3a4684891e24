# From the project's folder: docker build -f docker/Dockerfile --build-arg IMAGE=neuron .
#   neuron  SDK 2.28 and vLLM 0.35.0, for Inf2 and Trn1
#   tnx     SDK 2.25's transformers-neuronx and vLLM 0.9.2
#   cpu     CPU mode and vLLM 0.35.0
# The first two need a host whose Neuron driver is older than 2.29.
# For SageMaker, which expects root, add --build-arg RUN_AS=0.
ARG IMAGE=neuron

FROM public.ecr.aws/neuron/pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk2.28.0-ubuntu24.04 AS neuron
ENV RELEASE=0.35.0 SDK_FOLDER=/opt/conda

FROM public.ecr.aws/neuron/pytorch-inference-neuronx:2.7.0-neuronx-py310-sdk2.25.0-ubuntu22.04 AS tnx
ENV RELEASE=0.9.2 SDK_FOLDER=/opt/conda VLLM_NEURON_FRAMEWORK=transformers-neuronx

FROM python:3.11.7-slim-bookworm AS cpu
ENV RELEASE=0.35.0 VLLM_NEURON_CPU_MODE=1

# hadolint ignore=DL3006
FROM ${IMAGE}
WORKDIR /opt/source
COPY . .
RUN docker/install.sh "${RELEASE}" /opt/vllm "${SDK_FOLDER:-}" \
    && useradd --uid 10001 --create-home server \
    && install -d -o server /cache

# AWS's images point TEMP at a folder that only their own user can write.
ENV PATH=/opt/vllm/bin:${PATH} VLLM_CACHE_ROOT=/cache/vllm HF_HOME=/cache/huggingface TEMP=/tmp
ARG RUN_AS=10001
USER ${RUN_AS}
WORKDIR /home/server
VOLUME /cache
EXPOSE 8000 8080
LABEL org.opencontainers.image.version=0.2.0 \
    com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
# A first start compiles, which can take an hour.
HEALTHCHECK --start-period=90m --interval=15s --timeout=10s \
    CMD ["/opt/vllm/bin/python", "-m", "vllm_neuron.container.health"]
ENTRYPOINT ["/opt/vllm/bin/python", "-m", "vllm_neuron.container"]
