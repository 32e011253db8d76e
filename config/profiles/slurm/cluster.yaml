# Your cluster, for every config in this folder. All keys are optional.

account: null
cpu_partition: null
gpu_partition: null  # or a list, such as [gpu-a, gpu-b]

setup: null  # a bash script that every job sources first: module load, NCCL variables
container: null  # such as: apptainer exec --nv shardline.sif, built from Shardline's envs/shardline.def

controller_time: 24h  # of the job that `shardline submit` starts; within cpu_partition's limit

cpu_jobs:
  local: false  # true runs the CPU stages of small datasets on this machine, if your site allows it
  # time: 2h  # by default, time and memory follow from the size of the data
  # memory_gb: 8
  # sbatch: [--exclude=node7, --mail-type=FAIL]

shared_gpus: 4  # the most GPUs that the short runs of a sweep share in one job; 0 gives each run its own job

gpu_jobs:  # a run's `resources` block overrides these
  time: 4h  # of one attempt; a longer training is resubmitted
  # memory_gb: 64  # of a node's host; by default what check_model finds
  # gpu_memory_gb: 80  # a run that needs more is refused before it is queued
  # cpus_per_rank: 8
  # gpu_type: a100
  # constraint: hbm80
  # qos: normal
  # account: lab_gpu  # if it differs from the account above
  # sbatch: [--reservation=deadline]
  # gpus_per_node: 0  # on a cluster without GPUs
