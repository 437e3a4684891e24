# docker compose -f docker/compose.yaml --profile neuron up    (or --profile cpu)
x-server: &server
  command:
    - "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
    # The host from which a request's image may be fetched. None matches n/a, which leaves data: URLs.
    - "--allowed-media-domains=${MEDIA_DOMAIN:-n/a}"
  environment: [HF_TOKEN, VLLM_API_KEY, VLLM_MEDIA_URL_ALLOW_REDIRECTS=0]
  ports: ["127.0.0.1:8000:8000"]
  volumes: ["cache:/cache"]
  shm_size: 1gb
  init: true
  restart: on-failure
  pull_policy: build  # Or a changed checkout would go on running the image that was built first.

services:
  neuron:
    <<: *server
    profiles: [neuron]
    image: vllm-neuron:0.2.0
    build: {context: .., dockerfile: docker/Dockerfile, args: {IMAGE: neuron}}
    devices: [/dev/neuron0]
  cpu:
    <<: *server
    profiles: [cpu]
    image: vllm-neuron:0.2.0-cpu
    build: {context: .., dockerfile: docker/Dockerfile, args: {IMAGE: cpu}}

volumes:
  cache:
