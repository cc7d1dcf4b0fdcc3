# The recipe of the longer fit of pythia-160m in docs/figures.md, with its uptraining.
model: EleutherAI/pythia-160m
out: ../out/pythia-160m-long-fit
cache_ratio: 0.5
calibration_tokens: 147456
uptrain_tokens: 200k
