# SBS, changed in the same way. GeM would clamp the class token's negative values, so it is left out.
_BASE_: sbs_custom.yml
MODEL:
  BACKBONE: {NAME: build_timm_backbone, TIMM: vit_small_patch14_dinov2.lvd142m, FEAT_DIM: 384}
  HEADS: {POOL_LAYER: GlobalAvgPool}
INPUT: {SIZE_TRAIN: [126, 126], SIZE_TEST: [126, 126]}
SOLVER:
  BASE_LR: 0.00005
  HEADS_LR_FACTOR: 10.0
  MAX_EPOCH: 45
  DELAY_EPOCHS: 22
  WARMUP_ITERS: 112
  FREEZE_ITERS: 56
OUTPUT_DIR: logs/sbs_dinov2
