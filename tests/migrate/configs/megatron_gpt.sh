#!/bin/bash
export CUDA_DEVICE_MAX_CONNECTIONS=1
GPUS=4
NODES=${NODES:-2}
TP=2
MICRO=2
GLOBAL=$(($GPUS * $NODES / $TP * $MICRO * 4))

LAUNCH=(
    --nproc_per_node $GPUS  # on each machine
    --nnodes $NODES
    --master_port 6000
)
SHAPE=(--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 64)
SCHEDULE=(
    --train-iters 1000
    --lr 6.0e-4 --min-lr 6.0e-5
    --lr-decay-style cosine --lr-decay-iters 800
    --lr-warmup-fraction .01
    --adam-beta2 0.95
    --bf16
)
SCHEDULE+=(--micro-batch-size $MICRO --global-batch-size $GLOBAL)

torchrun ${LAUNCH[@]} pretrain_gpt.py "${SHAPE[@]}" "${SCHEDULE[@]}" \
    --tensor-model-parallel-size $TP \
    --use-distributed-optimizer \
    --data-path 3 corpora/web_text_document 1 corpora/books_text_document \
    --split 949,50,1 \
    --save-interval 100 --eval-interval 200 --log-interval 10
