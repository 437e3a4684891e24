"""Has sentence-transformers save tiny models, and record its own answers from the saved folders.

It runs as a script in that library's environment, with a folder to write to and the one with torch.
"""

import json
import string
import sys
from pathlib import Path

QUERY = "where is the rain"
TEXTS = ["in Spain", "The rain in SPAIN stays in the plain"]
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"


def main(root):
    import torch
    import transformers
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def base(name, kind=transformers.BertModel, template=None, adds_specials=True, **more):
        torch.manual_seed(0)
        letters = [prefix + each for prefix in ("", "##") for each in string.ascii_letters]
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
        vocabulary = {word: index for index, word in enumerate(words)}
        tokenizer = transformers.BertTokenizer(vocabulary, do_lower_case=False)
        if not adds_specials:
            core = tokenizer.backend_tokenizer
            core.post_processor = None
            tokenizer = transformers.TokenizersBackend(tokenizer_object=core, pad_token="[PAD]")
        tokenizer.chat_template = template
        config = transformers.BertConfig(
            vocab_size=len(words), hidden_size=32, intermediate_size=48, num_hidden_layers=2,
            num_attention_heads=2, max_position_embeddings=128, initializer_range=0.2, **more,
        )  # fmt: skip
        for each in kind(config), tokenizer:
            each.save_pretrained(root / name)
        return str(root / name)

    def embedder(*later, mode="mean", path=None, pooling=None, first=None, **settings):
        stages = [
            modules.Transformer(path or plain, **first or {}),
            modules.Pooling(32, mode, **pooling or {}),
        ]
        return SentenceTransformer(modules=[*stages, *later], device="cpu", **settings)

    def reranker(path=None, **settings):
        return CrossEncoder(path or classifier, device="cpu", **settings)

    head = transformers.BertForSequenceClassification
    plain, classifier = base("plain"), base("classifier", head, num_labels=1)
    prompts = {"prompts": {"query": "query "}}
    scoring = modules.Dense(32, 1, module_output_name="scores")
    models = {
        "mean": embedder(first={"max_seq_length": 48}, **prompts),
        "last": embedder(modules.Normalize(), mode="lasttoken", truncate_dim=8),
        "dense": embedder(
            modules.Normalize(), modules.Dropout(), modules.Dense(32, 40), mode="cls"
        ),
        "max": embedder(mode="max"),
        "joined": embedder(mode=["cls", "mean"]),
        "layer-norm": embedder(modules.LayerNorm(32)),
        "residual": embedder(modules.Dense(32, 32, use_residual=True)),
        "default-prompt": embedder(default_prompt_name="query", **prompts),
        "prompt-left-out": embedder(pooling={"include_prompt": False}, **prompts),
        "chat": embedder(path=base("plain-chat", template=CHAT)),
        "no-specials": embedder(
            first={"processing_kwargs": {"text": {"add_special_tokens": False}}}
        ),
        "identity": reranker(activation_fn=torch.nn.Identity()),
        "sigmoid": reranker(),
        "chat-pairs": reranker(base("bare-chat", head, CHAT, adds_specials=False, num_labels=1)),
        "chat-specials": reranker(base("classifier-chat", head, CHAT, num_labels=1)),
        "pooled-scores": CrossEncoder(modules=[*embedder(), scoring], device="cpu"),
    }
    for name, model in models.items():
        model.save(str(root / name), create_model_card=False)
    # The library no longer writes this setting, and still reads it.
    embedder().save(str(root / "lower-case"), create_model_card=False)
    (root / "lower-case/sentence_bert_config.json").write_text(
        json.dumps({"max_seq_length": 64, "do_lower_case": True})
    )
    answers = {}
    for name in "mean", "last", "dense", "default-prompt", "lower-case":
        answers[name] = SentenceTransformer(str(root / name), device="cpu").encode(TEXTS).tolist()
    for name in "identity", "sigmoid", "chat-pairs":
        pairs = [(QUERY, each) for each in TEXTS]
        answers[name] = CrossEncoder(str(root / name), device="cpu").predict(pairs).tolist()
    (root / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    sys.path.append(sys.argv[2])
    main(Path(sys.argv[1]))
