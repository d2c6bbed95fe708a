# Four ResNet-18 branches on your own data, sized for a laptop CPU. Set DATASETS.MANIFEST.
# With few images of each vehicle, cross-entropy alone learns little, so a triplet loss is added.
_BASE_: gmbff_veri.yml
PAPER: ""
MODEL:
  GMBFF:
    DIMS: [128, 512, 1024, 2048]
  BACKBONE:
    DEPTH: 18x
    LAST_STRIDE: 1
    FEAT_DIM: 512
  HEADS:
    POOL_LAYER: GeneralizedMeanPooling
  LOSSES:
    NAME: ["CrossEntropyLoss", "TripletLoss"]
    CE:
      EPSILON: 0.1
    TRI:
      HARD_MINING: True
INPUT:
  SIZE_TRAIN: [96, 96]
  SIZE_TEST: [96, 96]
  FLIP:
    ENABLED: True
  PADDING:
    ENABLED: True
    MODE: edge
    SIZE: 6
DATASETS:
  NAMES: ["Manifest"]
  TESTS: ["Manifest"]
DATALOADER:
  SAMPLER_TRAIN: NaiveIdentitySampler
  NUM_INSTANCE: 2
SOLVER:
  BASE_LR: 0.0003
  SCHED: CosineAnnealingLR
  IMS_PER_BATCH: 32
  MAX_EPOCH: 15
OUTPUT_DIR: logs/gmbff_custom
