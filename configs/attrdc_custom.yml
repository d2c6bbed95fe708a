# The three networks on your own data, sized for a laptop CPU. The filter and the DC network are
# weighed on validation identities, so a part that does not help there gets no weight.
_BASE_: attrdc_veri.yml
PAPER: ""
MODEL:
  TCBR:
    STRIDES: [2, 2]
  DC:
    TEMPERATURE: 1.0
    TRAIN_ENTRY: nearest
  ATTRIBUTES:
    MAX_EPOCH: 20
INPUT:
  SIZE_TRAIN: [64, 64]
  SIZE_TEST: [64, 64]
  FLIP:
    ENABLED: True
  PADDING:
    ENABLED: True
    MODE: edge
    SIZE: 4
DATASETS:
  NAMES: ["Manifest"]
  TESTS: ["Manifest"]
  VAL_FRACTION: 0.2
DATALOADER:
  NUM_INSTANCE: 2
SOLVER:
  MAX_EPOCH: 90
TEST:
  FUSION:
    METHOD: learned
    FILTER: soft
OUTPUT_DIR: logs/attrdc_custom
