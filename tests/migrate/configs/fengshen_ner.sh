#!/bin/bash
#SBATCH --job-name=tag_news   # shown in the queue
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=6
#SBATCH --gres=gpu:a100:4
#SBATCH -p long
#SBATCH -t 1-12
#SBATCH -o %x-%j.log

source activate tagging
export NCCL_DEBUG=WARN
WORK=/lab/work/tag_news
if [ ! -d ${WORK} ];then
  mkdir -p ${WORK}
fi

PER_GPU=2
STAGE=2
EPOCHS=$((PER_GPU / 2 + 1))
JSON="$WORK/ds.json"
cat <<EOT > $JSON
{
  "train_micro_batch_size_per_gpu": $PER_GPU,
  "gradient_clipping": 2,
  "steps_per_print": 50,
  "zero_optimization": {"stage": ${STAGE}, "reduce_bucket_size": $((5 * 10 ** 7))}
}
EOT
export PL_DEEPSPEED_CONFIG_PATH=$JSON

DATA="\
    --data_dir /lab/corpora/news \
    --train_batchsize $PER_GPU \
    --val_batchsize 16 \
    --max_seq_length 128 \
    "
MODEL="\
    --model_path $WORK/pretrain \
    --model_type bert \
    --decode_type crf \
    --learning_rate 3e-3 \
    "
TRAINER="
    --max_epochs $EPOCHS \
    --gpus 4 \
    --num_nodes $SLURM_NNODES \
    --accumulate_grad_batches 2 \
    --strategy deepspeed_stage_${STAGE} \
    --monitor val_f1 --mode max --save_top_k 3 \
    --save_last \
    --stochastic_weight_avg True \
    --default_root_dir $WORK
"
export options="$DATA $MODEL $TRAINER"
echo "started $(date)"
srun bash -c 'python3 finetune_sequence_tagging.py $options' 2>&1 | tee "$WORK/log.txt"
