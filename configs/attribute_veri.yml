# The attribute dense network on VeRi-776's colours and types.
# For the paper's Table 3, set MODEL.ATTRIBUTES.NETWORK and MODEL.ATTRIBUTES.HSV.
_BASE_: base.yml
MODEL:
  META_ARCHITECTURE: AttributeNet
  BACKBONE:
    PRETRAIN: False
SOLVER:
  BASE_LR: 0.001
  SCHED: CosineAnnealingLR
  ETA_MIN_LR: 0.00001
  IMS_PER_BATCH: 32
  MAX_EPOCH: 100
OUTPUT_DIR: logs/attribute_veri
