# Ainslie et al. (2023): pool by the mean, then train everything on the next token.
# They train for 5% of pretraining, far more than this. It is here as a baseline.
model: EleutherAI/pythia-160m
out: ../out/paper
kv_heads: 6
method: mean
loss: lm
train: all
uptrain_tokens: 5M
data: HuggingFaceFW/fineweb-edu:sample-10BT
