# fast-reid's bag of tricks with the ResNet-18, input size, batches and training time of
# strong_small_custom.yml. Warm-up and decay fall at the same shares of the run as in its own config.
_BASE_: base.yml
MODEL:
  BACKBONE: {NAME: build_resnet_backbone, DEPTH: 18x, LAST_STRIDE: 1, FEAT_DIM: 512}
  HEADS: {WITH_BNNECK: True}
  LOSSES:
    NAME: ["CrossEntropyLoss", "TripletLoss"]
    CE: {EPSILON: 0.1}
    TRI: {HARD_MINING: True}
INPUT:
  SIZE_TRAIN: [128, 128]
  SIZE_TEST: [128, 128]
  FLIP: {ENABLED: True}
  PADDING: {ENABLED: True}
  REA: {ENABLED: True}
DATASETS: {NAMES: ["Manifest"], TESTS: ["Manifest"]}
DATALOADER: {SAMPLER_TRAIN: NaiveIdentitySampler, NUM_INSTANCE: 2}
SOLVER:
  BASE_LR: 0.00035
  WEIGHT_DECAY: 0.0005
  WEIGHT_DECAY_NORM: 0.0005
  WEIGHT_DECAY_BIAS: 0.0005
  IMS_PER_BATCH: 32
  MAX_EPOCH: 30
  WARMUP_ITERS: 38
  STEPS: [10, 22]
OUTPUT_DIR: logs/bagtricks_custom
