# The bag of tricks with the backbone, input size and steps of strong_custom.yml. It also gets that
# recipe's learning rates, since its own are a ResNet's.
_BASE_: bagtricks_custom.yml
MODEL:
  BACKBONE: {NAME: build_timm_backbone, TIMM: vit_small_patch14_dinov2.lvd142m, FEAT_DIM: 384}
INPUT: {SIZE_TRAIN: [126, 126], SIZE_TEST: [126, 126]}
SOLVER: {BASE_LR: 0.00005, HEADS_LR_FACTOR: 10.0, MAX_EPOCH: 45, WARMUP_ITERS: 56, STEPS: [15, 34]}
OUTPUT_DIR: logs/bagtricks_dinov2
