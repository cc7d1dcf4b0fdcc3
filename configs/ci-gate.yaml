# Convert, uptrain, and push only if every gate holds. A failed gate exits with 3.
model: EleutherAI/pythia-160m
out: ../out/gated
cache_ratio: 0.5
uptrain_tokens: 200k
max_ppl_ratio: 1.3
min_retrieval: 0.5
report: ../out/gated.md
# push: your-name/pythia-160m-gqa   # private, and needs HF_TOKEN
