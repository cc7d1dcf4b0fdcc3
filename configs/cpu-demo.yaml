# A few minutes on a laptop:  gqa-convert run configs/cpu-demo.yaml
# Keys are the flags of `convert`. Paths are relative to this file.
model: EleutherAI/pythia-160m
out: ../out/pythia-160m-gqa
cache_ratio: 0.5
effort: quick
