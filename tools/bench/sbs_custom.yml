# fast-reid's stronger baseline, scaled in the same way. Its ResNet-18 has no non-local blocks.
_BASE_: bagtricks_custom.yml
MODEL:
  FREEZE_LAYERS: [backbone]
  HEADS:
    NECK_FEAT: after
    POOL_LAYER: GeneralizedMeanPoolingP
    CLS_LAYER: CircleSoftmax
    SCALE: 64
    MARGIN: 0.35
  LOSSES:
    TRI: {MARGIN: 0.0}
INPUT:
  AUTOAUG: {ENABLED: True, PROB: 0.1}
SOLVER:
  SCHED: CosineAnnealingLR
  ETA_MIN_LR: 0.0000007
  DELAY_EPOCHS: 15
  WARMUP_ITERS: 75
  FREEZE_ITERS: 37
OUTPUT_DIR: logs/sbs_custom
