# The attribute network on your own color and type labels, sized for a laptop CPU.
_BASE_: attribute_veri.yml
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
SOLVER:
  BASE_LR: 0.003
  MAX_EPOCH: 40
OUTPUT_DIR: logs/attribute_custom
