# GMBFF's baseline on VeRi-776: ResNet-50's pooled feature.
_BASE_: gmbff_veri.yml
PAPER: GMBFF baseline
MODEL:
  META_ARCHITECTURE: Baseline
SOLVER:
  SCHED: MultiStepLR
  STEPS: [10, 25]
  MAX_EPOCH: 40
TEST:
  FUSION:
    METHOD: mean
OUTPUT_DIR: logs/baseline_veri
