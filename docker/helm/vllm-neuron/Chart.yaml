apiVersion: v2
name: vllm-neuron
description: Serves a model with vLLM on AWS Inferentia2 and Trainium1.
version: 0.2.0
appVersion: 0.2.0
