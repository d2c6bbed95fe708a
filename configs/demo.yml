# Three small branches from random weights, for `fastvehicle demo`.
_BASE_: gmbff_custom.yml
MODEL:
  GMBFF:
    DIMS: [128, 256, 512]
  BACKBONE:
    LAST_STRIDE: 2
    PRETRAIN: False
INPUT:
  SIZE_TRAIN: [48, 48]
  SIZE_TEST: [48, 48]
  PADDING:
    SIZE: 2
DATALOADER:
  NUM_INSTANCE: 4
SOLVER:
  BASE_LR: 0.001
  MAX_EPOCH: 12
OUTPUT_DIR: logs/demo
