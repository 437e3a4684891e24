# docker compose -f docker/compose.yaml --profile neuron up    (or --profile cpu)
x-server: &server
  command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
  environment: [HF_TOKEN]
  ports: ["127.0.0.1:8000:8000"]
  volumes: ["cache:/cache"]
  shm_size: 1gb
  init: true
  restart: on-failure

services:
  neuron:
    <<: *server
    profiles: [neuron]
    build: {context: .., dockerfile: docker/Dockerfile, args: {IMAGE: neuron}}
    devices: [/dev/neuron0]
  cpu:
    <<: *server
    profiles: [cpu]
    build: {context: .., dockerfile: docker/Dockerfile, args: {IMAGE: cpu}}

volumes:
  cache:
