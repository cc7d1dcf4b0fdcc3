# The recipe of the uptrained pythia-160m of docs/figures.md, from the model's own samples.
model: EleutherAI/pythia-160m
out: ../out/pythia-160m-uptrained
cache_ratio: 0.5
calibration_tokens: 49152
uptrain_tokens: 300k
