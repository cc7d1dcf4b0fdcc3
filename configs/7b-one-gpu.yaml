# A 7B model on one 80 GB GPU. Add --dry-run first to see the memory and disk that it needs.
model: allenai/OLMo-7B-hf
out: ../out/olmo-7b-gqa16
kv_heads: 16
effort: thorough
data: HuggingFaceFW/fineweb-edu:sample-10BT
uptrain_tokens: 20M
seq_len: 2048
max_ppl_ratio: 1.2
