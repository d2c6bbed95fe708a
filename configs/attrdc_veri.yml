# The attribute, plain and DC networks on VeRi-776, and the six rows of the paper's Table 2.
_BASE_: attribute_veri.yml
PAPER: Attribute+DC
MODEL:
  META_ARCHITECTURE: DCReid
  BACKBONE:
    NAME: build_tcbr_backbone
    FEAT_DIM: 100
  HEADS:
    NAME: DCHead
  DC:
    MODE: feature_set
    ABLATION: True
  LOSSES:
    TRI:
      MARGIN: 0.3
DATALOADER:
  SAMPLER_TRAIN: NaiveIdentitySampler
  NUM_INSTANCE: 4
TEST:
  METRIC: euclidean
OUTPUT_DIR: logs/attrdc_veri
