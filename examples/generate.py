"""Generates text with a small model in 4 bits: python examples/generate.py"""

from transformers import AutoTokenizer

import nybble.torch

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The device may be "cuda". A checkpoint that is quantized already needs no format.
model = nybble.torch.from_pretrained(name, device="cpu", format="int4-g32-zp")
tokenizer = AutoTokenizer.from_pretrained(name)

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**prompt.to(model.device), max_new_tokens=12)
print(tokenizer.decode(tokens[0]))
