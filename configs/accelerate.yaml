# Data parallelism on one machine. gqa-convert sets the precision from the checkpoint.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"
use_cpu: false
