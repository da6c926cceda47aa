"""Embeds sentences with a Hugging Face model, on real tokens only."""

import torch
from transformers import AutoModel, AutoTokenizer

import torch_ragged as nested
from torch_ragged.transformers import unpad

NAME = "sentence-transformers/all-MiniLM-L6-v2"
texts = ["A cat sleeps.", "A kitten is taking a long nap on the sofa.", "Interest rates rose again."]
tokenizer, model = AutoTokenizer.from_pretrained(NAME), unpad(AutoModel.from_pretrained(NAME))

with torch.no_grad():
    embeddings = model(nested.nested_tensor(tokenizer(texts)["input_ids"])).last_hidden_state.mean(dim=1)
    # The tokenizer's padded output works too, and gives a padded result.
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    sums = model(**inputs).last_hidden_state.sum(dim=1)

torch.testing.assert_close(sums / inputs["attention_mask"].sum(1, keepdim=True), embeddings)
print("similarity to the first:", torch.cosine_similarity(embeddings[:1], embeddings[1:]).tolist())
