# Made the SmolLM2-1.7B at 8 x 128 of docs/figures.md, from the model's own samples.
model: HuggingFaceTB/SmolLM2-1.7B
out: ../out/smollm2-1.7b-gqa
cache_ratio: 0.5
