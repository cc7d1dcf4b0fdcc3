# Made the uptrained chat model of docs/figures.md, from the model's own samples.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
out: ../out/smollm2-1.7b-instruct-gqa
cache_ratio: 0.5
context: 1024
uptrain_tokens: 32k
