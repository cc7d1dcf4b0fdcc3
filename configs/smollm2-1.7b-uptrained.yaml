# Made the uptrained SmolLM2-1.7B of docs/figures.md, from the model's own samples.
# Its longer run there is `gqa-convert uptrain OUT LONGER --tokens 64k` on this output.
model: HuggingFaceTB/SmolLM2-1.7B
out: ../out/smollm2-1.7b-uptrained
cache_ratio: 0.5
uptrain_tokens: 64k
