"""`BatchConfig.check` rejects batches without the pairs that a loss needs, and names the cause."""

import itertools

import pytest

from fastvehicle import UserError
from fastvehicle.config.loading import SHIPPED_CONFIG_DIRECTORY, load_config
from fastvehicle.engine.loader.samplers import BatchConfig, build_sampler
from tests.support import load_single_config, train_tiny_run

from fastreid.data import build_reid_train_loader
from fastreid.data.common import CommDataset

BATCH_SIZE = "SOLVER.IMS_PER_BATCH"
NUM_INSTANCE = "DATALOADER.NUM_INSTANCE"
SAMPLER = "DATALOADER.SAMPLER_TRAIN"
LOSSES = "MODEL.LOSSES.NAME"
SINGLE_IDENTITY = [BATCH_SIZE, 4, NUM_INSTANCE, 4]


def check_batches(
    *settings, identity_count=500, images_per_identity=4, process_count=1, config="gmbff_custom.yml"
):
    labels = [row // images_per_identity for row in range(identity_count * images_per_identity)]
    batches = BatchConfig.from_config(load_config(config, settings), labels, process_count)
    batches.check()
    return batches


@pytest.mark.parametrize("loss", ["TripletLoss", "CircleLoss", "Cosface"])
@pytest.mark.parametrize(
    ("settings", "data", "cause"),
    [
        (SINGLE_IDENTITY, {}, "two identities"),
        (
            [BATCH_SIZE, 8, NUM_INSTANCE, 4],
            {"process_count": 2},
            "4 images for each process holds just one",
        ),
        ([NUM_INSTANCE, 1], {}, "two images of each identity"),
        ([SAMPLER, "TrainingSampler", BATCH_SIZE, 16], {}, "most of TrainingSampler's batches"),
        ([SAMPLER, "ImbalancedDatasetSampler", BATCH_SIZE, 16], {}, "lack them"),
        ([], {"images_per_identity": 1}, "only one image of each identity"),
        ([], {"identity_count": 1}, "only one identity"),
    ],
)
def test_check_rejects_batch_without_pairs(loss, settings, data, cause):
    with pytest.raises(UserError, match=f"{loss}.*{cause}"):
        check_batches(LOSSES, [loss], *settings, **data)


def test_check_includes_implicit_triplet_loss_of_dc_network():
    with pytest.raises(UserError, match="two identities"):
        check_batches(*SINGLE_IDENTITY, config="attrdc_custom.yml")


@pytest.mark.parametrize(
    "settings",
    [
        [LOSSES, ["CrossEntropyLoss"]],
        ["MODEL.LOSSES.TRI.SCALE", 0],
        ["MODEL.META_ARCHITECTURE", "AttributeNet"],
        ["SOLVER.MAX_EPOCH", 0],
    ],
)
def test_check_accepts_single_identity_without_pair_loss(settings):
    assert not check_batches(*SINGLE_IDENTITY, *settings).pair_losses


def test_check_accepts_random_batches_with_pairs():
    assert check_batches(
        SAMPLER, "TrainingSampler", BATCH_SIZE, 64, identity_count=576, images_per_identity=65
    ).pair_losses


@pytest.mark.parametrize(
    "config", sorted(file.name for file in SHIPPED_CONFIG_DIRECTORY.glob("*.yml"))
)
def test_check_accepts_shipped_configs_with_four_processes(config):
    assert check_batches(config=config, process_count=4).local_batch_size >= 4


@pytest.mark.parametrize("sampler", ["NaiveIdentitySampler", "BalancedIdentitySampler"])
@pytest.mark.parametrize("process_count", [1, 2])
def test_check_accepts_only_batches_with_positives_and_negatives(sampler, process_count):
    accepted_count = 0
    cfg = load_config("gmbff_custom.yml")
    for batch_size, instance_count, identity_count in itertools.product(
        (4, 16, 64), (1, 2, 4), (2, 5, 40)
    ):
        items = [("", index // 3, 0) for index in range(3 * identity_count)]
        labels = [item[1] for item in items]
        cfg.merge_from_list(
            [SAMPLER, sampler, BATCH_SIZE, batch_size, NUM_INSTANCE, instance_count]
        )
        batches = BatchConfig.from_config(cfg, labels, process_count)
        try:
            batches.check()
            stream = build_sampler(cfg, items, batches.local_batch_size, 0)
        except UserError:
            continue
        rows = itertools.islice(stream, batches.local_batch_size)
        assert 1 < len({labels[row] for row in rows}) < batches.local_batch_size
        accepted_count += 1
    assert accepted_count


def test_check_error_names_the_settings_and_their_values():
    with pytest.raises(
        UserError, match=f"{BATCH_SIZE}=4, {NUM_INSTANCE}=4 .*2000 training images of 500"
    ):
        check_batches(*SINGLE_IDENTITY)


def test_run_rejects_invalid_batch_before_first_step(manifest, tmp_path):
    with pytest.raises(UserError, match=f"two identities.*{NUM_INSTANCE}=4"):
        train_tiny_run("gmbff_custom.yml", tmp_path, manifest, *SINGLE_IDENTITY)
    assert not list(tmp_path.rglob("*.pth"))


def test_build_reid_train_loader_rejects_single_identity_batch(manifest, tmp_path):
    images = CommDataset([(f"{index}.jpg", index // 4, 0) for index in range(24)])
    with pytest.raises(UserError, match="two identities"):
        build_reid_train_loader(
            load_single_config(tmp_path, manifest, *SINGLE_IDENTITY), train_set=images
        )
