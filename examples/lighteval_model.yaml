model_parameters:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  max_model_length: 256
  override_chat_template: false
  generation_parameters:
    temperature: 0
