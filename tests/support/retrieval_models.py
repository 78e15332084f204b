"""A tiny BERT as an embedder and as a reranker, each with what transformers computes for it."""

import json
from string import ascii_lowercase

import numpy as np
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

WIDTH, MAX_LENGTH = 32, 48
_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", *ascii_lowercase, *("##" + c for c in ascii_lowercase)]


class _Tiny:
    def __init__(self, folder, kind):
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = BertConfig(vocab_size=len(_TOKENS), max_position_embeddings=MAX_LENGTH, **sizes)
        config.num_labels, config.initializer_range = 1, 0.2
        self.path, self._model = folder, kind(config).eval()
        self.tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(_TOKENS)})
        self._model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _run(self, *texts):
        with torch.no_grad():
            return self._model(**self.tokenizer(*texts, truncation=True, max_length=MAX_LENGTH, return_tensors="pt"))


class TinyEmbedder(_Tiny):
    def __init__(self, folder):
        super().__init__(folder, BertModel)
        kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        files = {
            "modules.json": [{"path": at, "type": f"sentence_transformers.models.{kinds[at]}"} for at in kinds],
            "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
            "config_sentence_transformers.json": {"prompts": {"query": "q: ", "document": "d: "}},
        }
        (folder / "1_Pooling").mkdir()
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))

    def assert_embeds(self, vectors, texts, dimensions=WIDTH, pooled=slice(None)):
        """Texts are cut to the model's limit. A vector is the mean of the tokens in `pooled`."""
        rows = [self._run(text).last_hidden_state[0, pooled] for text in texts]
        means = np.stack([each.mean(0).numpy()[:dimensions] for each in rows])
        np.testing.assert_allclose(vectors, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-3)


class TinyReranker(_Tiny):
    def __init__(self, folder):
        super().__init__(folder, BertForSequenceClassification)

    def score(self, query, document):
        return self._run(query, document).logits.sigmoid().item()
