"""Continues prompts of different lengths without computing on their padding."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_ragged.transformers import unpad

NAME = "distilbert/distilgpt2"
prompts = ["Hello,", "The capital of France is", "After a long day of walking through the hills, the travellers"]
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
options = {"max_new_tokens": 12, "no_repeat_ngram_size": 2, "pad_token_id": tokenizer.pad_token_id}

with_padding = model.generate(**inputs, **options)
tokens = unpad(model).generate(**inputs, **options)

assert tokens.equal(with_padding)
print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")
