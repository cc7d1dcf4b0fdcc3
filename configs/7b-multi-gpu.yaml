# The same on eight GPUs. The trained weights are sharded if they would not fit on each:
#   accelerate launch --config_file configs/accelerate.yaml -m gqa_convert run configs/7b-multi-gpu.yaml
model: allenai/OLMo-7B-hf
out: ../out/olmo-7b-gqa8
kv_heads: 8
effort: thorough
data: HuggingFaceFW/fineweb-edu:sample-10BT
uptrain_tokens: 200M
seq_len: 2048
batch_tokens: 65536
max_ppl_ratio: 1.2
